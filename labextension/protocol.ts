/** Every request that the view makes. `tfinspect/inspector/protocol.py` answers them. */
export interface Requests {
  runs: { params: Record<string, never>; result: RunEntry[] };
  view: {
    params: { run: string; todo: Action[]; start: number; count: number; jumps: number | null };
    result: View;
  };
  replay: { params: { run: string; everything: boolean }; result: null };
  /** Goes on with an interrupted search for the faulty step. */
  resume: { params: { run: string }; result: null };
  restore: {
    params: { run: string; step: number; confirmed: boolean };
    /** It has to be confirmed if it would lose later training. `View` has a refusal's reason. */
    result: "done" | "confirm" | "refused";
  };
  /** Answered when the scan has ended. Meanwhile `view` tells how far it has got. */
  scan: { params: { run: string }; result: null };
  samples: { params: { run: string }; result: SampleTable | null };
  given: { params: { run: string }; result: GivenRow | "not kept" | null };
  recompute_given: { params: { run: string }; result: GivenRow | null };
  depth: { params: { run: string }; result: Depth | null };
  values: {
    params: ValuesParams;
    /** Null if the value was not kept. `recompute` then has it. */
    result: Values | null;
  };
  recompute: { params: ValuesParams; result: Values };
  plotly: { params: Record<string, never>; result: ArrayBuffer | ArrayBufferView };
}

interface ValuesParams {
  run: string;
  step: number;
  dump: number;
  bins: boolean;
  window: HeatmapWindow;
}

interface Values {
  histogram: Histogram | null;
  heatmap: Heatmap | null;
}

export type Action =
  | ({ type: "filter" } & Filter)
  | { type: "row"; key: string; open?: boolean; choose?: boolean }
  | { type: "move"; to: number | string }
  | { type: "parent"; key: string }
  | { type: "select"; step: number; dump: number }
  | { type: "step"; step: number }
  | { type: "cancel_scan" }
  | { type: "undo_ignore" }
  | { type: "finding"; key: string; hop?: number }
  | { type: "ignore"; layer: string; ignored: boolean; stay?: boolean };

export interface Request {
  ticket: string;
  method: keyof Requests;
  params: object;
}

/** A reply carries its request's ticket. An event says that the views should ask again. */
export interface Message {
  ticket?: string;
  result?: unknown;
  error?: string;
  /** Asking again would give the same error. */
  final?: boolean;
  event?: "connected" | "changed";
}

export interface RunEntry {
  key: string;
  number: number;
  /** Its latest call. `began` is in seconds since 1970. */
  call: { kind: string; model: string; cell: number | null; began: number | null } | null;
  active: boolean;
  error: boolean;
}

export interface View {
  verdict: Verdict;
  restore: RestoreTarget | null;
  /** Why Restore was refused, for as long as that holds. */
  restore_refusal: string | null;
  /** The path of the layer that was just ignored. */
  undo_ignore: string | null;
  timeline: Timeline | null;
  search: Search;
  active: boolean;
  /** Whether the kernel is running a cell. */
  busy: boolean;
  /** Whether the search for a faulty step was interrupted. */
  interrupted: boolean;
  ignored: string[];
  step: number | null;
  unreplayed: number;
  filter: Filter;
  jumps: number;
  tree: Tree | null;
  tensor: Tensor | null;
}

export interface Verdict {
  status: "error" | "warning" | "healthy" | "running" | "unknown";
  title: string;
  lead: Finding | null;
  watched: string;
  /** What was not fully watched. Empty if there is nothing. */
  unwatched: string;
  outcome: string;
  /** Whether the outcome holds a warning, as when too many steps were skipped. */
  outcome_warns: boolean;
  skipped: boolean;
  others: Finding[];
  counts: string;
  warned: boolean;
}

export interface RestoreTarget {
  step: number;
  number: number;
  model: string;
  /** Whether the model's weights are ruined now. */
  needed: boolean;
  /** Whether a click has restored them, and they have not changed since. */
  done: boolean;
}

export interface Finding {
  key: string;
  severity: "error" | "warning" | "notice";
  title: string;
  count: number;
  op: string | null;
  layer: string | null;
  path: string | null;
  source: Source | null;
  message: string;
  why: string;
  /** From the source to the origin. A long one leaves out hops in its middle. */
  trail: { hop: number; label: string; name: string }[];
  fix: string;
  node: string | null;
  /** Whether there is one to ask for. */
  faulty_row: boolean;
  ignorable: boolean;
}

export interface Search {
  possible: boolean;
  progress: ScanProgress | null;
  /** Changes whenever the answer to `samples` does. 0 while there is none. */
  table: number | string;
}

export interface ScanProgress {
  batches: number;
  total: number | null;
  bad: number;
}

export interface SampleTable {
  summary: string;
  unwatched: string;
  rows: {
    sample: number | null;
    source: string | null;
    column: string | null;
    value: string | null;
    error: string;
  }[];
  more: number;
  python: string | null;
}

export interface GivenRow {
  title: string;
  source: string | null;
  cells: Cell[];
  text: string | null;
  image: Picture | null;
}

export interface Cell {
  name: string;
  value: string;
  bad: boolean;
}

export interface Picture {
  width: number;
  height: number;
  /** Three bytes for each pixel, in base64. */
  rgb: string;
  caption: string;
}

export interface Source {
  label: string;
  text: string;
  line: number;
  /** The cell's execution count, which means nothing in this notebook unless it `ran_here`. */
  cell: number | null;
  ran_here: boolean;
  cell_id: string | null;
}

export interface Timeline {
  /** Whose curve it is, if the run has several calls. */
  call: string | null;
  length: number;
  x: number[];
  y: (number | null)[];
  log: boolean;
  /** The steps that were undone, in groups that are too close to tell apart. */
  skipped: { first: number; last: number; count: number }[];
  steps: {
    step: number;
    number: number;
    label: string;
    error: boolean;
    skipped: boolean;
    plotted: boolean;
  }[];
}

export interface Filter {
  text: string;
  non_finite: boolean;
  phases: string[];
  bookkeeping: boolean;
}

export interface Tree {
  total: number;
  start: number;
  rows: Row[];
  cursor: number | null;
  cursor_row: Row | null;
  phases: { phase: string; label: string }[];
  size: number;
  matches: number;
  hidden: number;
  error: string | null;
  notes: string[];
}

export interface Row {
  key: string;
  kind: "phase" | "layer" | "op" | "iteration";
  label: string;
  detail: string;
  /** An op's tensor name, or a layer's path. */
  name: string | null;
  level: number;
  position: number;
  siblings: number;
  open: boolean | null;
  badges: string[];
  origin: boolean;
  /** Its part in the trail that led to the origin. */
  trail: "source" | "trail" | null;
  /** Whether it carried the value on from the origin to the harm. */
  carrier: boolean;
  ignored: boolean;
}

export interface Tensor {
  dump: number;
  /** Changes whenever a link is followed, also to the tensor that is already selected. */
  visit: number;
  name: string;
  op: string;
  layer: string | null;
  shape: number[];
  /** The unfit element, if the dump is on the trail. */
  element: number[] | null;
  type: string;
  statistics: { name: string; value: string; bad: boolean }[];
  non_finite: boolean;
  source: Source | null;
  inputs: Links;
  consumers: Links;
  loop: Loop | null;
  python: string | null;
}

export interface Links {
  links: {
    dump: number;
    label: string;
    name: string;
    badges: string[];
    ignored: boolean;
    carrier: boolean;
  }[];
  more: number;
}

export interface Loop {
  label: string;
  count: number;
  previous: number | null;
  next: number | null;
  first_bad: number | null;
}

export interface Histogram {
  counts: number[];
  labels: string[];
  ticks: { at: number; text: string }[];
  special: { label: string; count: number }[];
}

export interface HeatmapWindow {
  columns: number;
  at?: number[];
  axes?: number[];
  next_bad?: boolean;
  whole?: boolean;
}

export interface Heatmap {
  rows: number[];
  columns: number[];
  shades: (number | null)[][];
  texts: string[][];
  at: number[];
  axes: number[];
  cell: [number, number];
  value: string;
  partial: boolean;
  whole: boolean;
  numeric: boolean;
}

export interface Depth {
  layers: string[];
  /** Each layer's name, or its path if the name is not unique. */
  unique: string[];
  /** The weights that the step left non-finite. */
  ruined: (DepthPoint | null)[];
  activations: (DepthPoint | null)[];
  gradients: (DepthPoint | null)[];
}

export interface DepthPoint {
  dump: number;
  peak: number;
  bad: boolean;
  label: string;
}
