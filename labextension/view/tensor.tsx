import type {
  Links as LinksData,
  Loop as LoopData,
  Statistic,
  Tensor as TensorData,
} from "../protocol";
import { Copy } from "./copy";
import { useInspection } from "./inspection";
import { SourceLink } from "./source";
import { Badges } from "./status";
import { Values } from "./values";

interface Props {
  tensor: TensorData | null;
  step: number;
  active: boolean;
  busy: boolean;
}

type Select = (dump: number) => void;

export function Tensor({ tensor, step, active, busy }: Props) {
  const inspection = useInspection();
  const select: Select = (dump) => inspection.act({ type: "select", step, dump });
  return (
    <section class="tfi-tensor" role="region" aria-label="Tensor" tabIndex={0}>
      {tensor ? (
        <>
          <div class="tfi-heading">
            <b>
              {tensor.name
                .split("/")
                .flatMap((part, n) => (n ? ["/", <wbr key={n} />, part] : [part]))}
            </b>{" "}
            <span class="tfi-muted">{tensor.type}</span>{" "}
            {tensor.python && <Copy key={tensor.python} code={tensor.python} />}
          </div>
          {tensor.loop && <Loop loop={tensor.loop} select={select} />}
          <Statistics statistics={tensor.statistics} />
          <Values tensor={tensor} step={step} active={active} busy={busy} />
          <div class="tfi-neighbours">
            <Links
              title={tensor.inputs.links.length > 1 ? "Inputs" : "Input"}
              links={tensor.inputs}
              select={select}
            />
            <Links title="Used by" links={tensor.consumers} select={select} />
            {tensor.source && (
              <p class="tfi-source">
                <span class="tfi-muted">Source</span> <SourceLink source={tensor.source} />{" "}
                <code title={tensor.source.text}>{tensor.source.text}</code>
              </p>
            )}
          </div>
        </>
      ) : (
        <p class="tfi-muted">Select a node to see its tensor.</p>
      )}
    </section>
  );
}

export function Statistics({ statistics }: { statistics: Statistic[] }) {
  return (
    <div class="tfi-statistics">
      {statistics.map(({ name, value, bad }) => (
        <div key={name} class={bad ? "tfi-bad" : ""}>
          <small>{name}</small> {value}
        </div>
      ))}
    </div>
  );
}

function Links({ title, links, select }: { title: string; links: LinksData; select: Select }) {
  if (!links.links.length) return null;
  return (
    <p class="tfi-links" role="group" aria-label={title}>
      <span class="tfi-muted">{title}</span>
      {links.links.map((link, position) => (
        // By position, so that the focus stays and Enter walks on along the path.
        <span key={position}>
          <button
            class={`tfi-link ${link.carrier ? "tfi-strong" : ""}`}
            title={link.carrier ? `${link.name}, on the way to the harm` : link.name}
            onClick={() => select(link.dump)}
          >
            {link.label}
          </button>
          <Badges badges={link.badges} ignored={link.ignored} />
        </span>
      ))}
      {links.more > 0 && <span class="tfi-muted">and {links.more} more</span>}
    </p>
  );
}

function Loop({ loop, select }: { loop: LoopData; select: Select }) {
  const go = (dump: number | null) => () => dump !== null && select(dump);
  return (
    <div class="tfi-controls">
      <button
        class="tfi-step"
        aria-label="Previous iteration"
        aria-disabled={loop.previous === null}
        onClick={go(loop.previous)}
      >
        ‹
      </button>
      <span>Iteration {loop.label}</span>
      <button
        class="tfi-step"
        aria-label="Next iteration"
        aria-disabled={loop.next === null}
        onClick={go(loop.next)}
      >
        ›
      </button>
      <span class="tfi-muted">{loop.count} recorded</span>
      {loop.first_bad !== null && (
        <button class="tfi-link" onClick={go(loop.first_bad)}>
          First bad iteration
        </button>
      )}
    </div>
  );
}
