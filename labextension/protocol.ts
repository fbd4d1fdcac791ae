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
  /** Answered when the search has ended. `view` tells what it is doing, and then what it found. */
  find_fix: { params: { run: string }; result: null };
  /** Adds the recorded steps of the Layers tab's call to its statistics. */
  measure: { params: { run: string }; result: null };
  layer_grid: {
    params: { run: string; call: number; statistic: string };
    result: LayerGrid | null;
  };
  layer_history: {
    params: { run: string; call: number; layer: string; statistic: string };
    result: LayerHistory;
  };
  differences: { params: { run: string }; result: Differences | null };
  /** Null if the layer's outputs were not kept. */
  outputs: {
    params: { run: string; layer: string; window: HeatmapWindow };
    result: Outputs | null;
  };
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
  | { type: "cancel_fix" }
  | { type: "layers"; open?: boolean; call?: number; statistic?: string; layer?: string }
  | { type: "finding_layer"; key: string }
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
  /** Null if there is no fault that an edit could be tried on. */
  fix: Fix | null;
  layers: Layers | null;
  /** Whether the run is one of `tfinspect.compare`. */
  compared: boolean;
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
  /** Whether it links to its layer in the Layers tab, or among a comparison's differences. */
  in_layers: boolean;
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
  /** Each loss stands at the training step before it. */
  validation: { x: number[]; y: (number | null)[] };
  /** The numbers of the steps at which the loss spiked. */
  spikes: number[];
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
  statistics: Statistic[];
  non_finite: boolean;
  source: Source | null;
  inputs: Links;
  consumers: Links;
  loop: Loop | null;
  python: string | null;
}

export interface Statistic {
  name: string;
  value: string;
  bad: boolean;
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

export interface Fix {
  /** What the search is doing, while one runs. */
  progress: string | null;
  edit: Edit | null;
  /** Why the latest search found none. */
  reason: string | null;
}

export interface Edit {
  place: string;
  diff: { sign: "-" | "+" | " "; text: string }[];
  before: string;
  after: string;
  checked: string;
  /** Its cell with the text that ran, in which `before` starts at the line of index `first`. */
  cell: { id: string | null; count: number; source: string; first: number } | null;
}

export interface Layers {
  /** Whether the Layers tab is in front. */
  open: boolean;
  calls: { call: number; label: string }[];
  call: number;
  statistic: string;
  /** The chosen layer's path. A comparison's chart has the same one chosen. */
  layer: string | null;
  /** The step of the warning whose link was followed, and how many links have been. */
  step: number | null;
  visit: number;
  /** How many of the call's recorded steps have no statistics yet. */
  unmeasured: number;
  /** Changes whenever the call's statistics do. */
  revision: string;
}

/** The first and the last of the steps that share a column. */
export type Span = [number, number];

export interface LayerGrid {
  statistic: string;
  paths: string[];
  names: string[];
  spans: Span[];
  /** Float32 in base64, layer by layer: NaN where there is none, infinite where it is not finite. */
  values: string;
  /** Packed alike, from -1 to 1. `scale` says what -1, 0 and 1 stand for. */
  shades: string;
  scale: (string | null)[];
}

export interface LayerHistory {
  path: string;
  spans: Span[];
  /** For each column, the step that the grid shows. */
  cells: { step: number; statistics: Statistic[] }[];
  /** `fractions` has a row for each bin between two `edges`, and a column for each span. */
  histograms: { edges: string[]; log: boolean; fractions: number[][] } | null;
}

export interface Differences {
  ours: string;
  theirs: string;
  tolerance: number;
  /** The paths of the layer that makes the difference, and of the one to open at. */
  blamed: string | null;
  first: string | null;
  layers: { path: string; name: string; partner: string; whole: Size; own: Size }[];
}

/** `size` is null if it is infinite. */
export interface Size {
  size: number | null;
  text: string;
}

export interface Outputs {
  path: string;
  type: string;
  shape: number[];
  non_finite: boolean;
  /** If only one row of the batch was kept, its number. */
  row: number | null;
  /** The model's and the other side's, as are the `values` at the heatmap's element. */
  histograms: [Histogram, Histogram];
  values: [string, string];
  heatmap: Heatmap;
}
