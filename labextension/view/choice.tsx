import { useMemo } from "preact/hooks";
import { useInspection } from "./inspection";

interface Props {
  label: string;
  value: string;
  /** Each option's value and text. */
  options: [string, string][];
  onChange: (value: string) => void;
}

export function Choice({ label, value, options, onChange }: Props) {
  // There may be hundreds, and a click repaints the view several times.
  const items = useMemo(
    () =>
      options.map(([key, text]) => (
        <option key={key} value={key}>
          {text}
        </option>
      )),
    [options],
  );
  return (
    <select
      class="tfi-choice"
      aria-label={label}
      value={value}
      onChange={(event) => onChange(event.currentTarget.value)}
    >
      {items}
    </select>
  );
}

/**
 * The position among `paths` of the layer that is chosen in the kernel, or is on its way there. A
 * block stands for its last layer. `lacking` names a chosen layer that is not among them.
 */
export function useChosenLayer(paths: string[], confirmed: string | null, first?: string | null) {
  const inspection = useInspection();
  const path = inspection.unconfirmed("layers").findLast(({ layer }) => layer)?.layer ?? confirmed;
  const places = [
    paths.indexOf(path ?? ""),
    paths.findLastIndex((each) => path !== null && each.startsWith(`${path}/`)),
  ];
  const found = places.find((place) => place >= 0);
  const row = found ?? Math.max(0, paths.indexOf(first ?? ""));
  const choose = (to: number) => {
    const layer = paths[Math.max(0, Math.min(to, paths.length - 1))];
    if (layer !== path) inspection.act({ type: "layers", layer });
  };
  return { row, lacking: found === undefined ? path : null, choose };
}
