// `make messages` writes this file from slotviz/view/messages.py. Change that one.

export type Values = Float32Array | Float64Array | Uint8Array;
/** A matrix, as rows that share one buffer. */
export type Grid = Values[];

export type Message = StateMessage | CopyMessage | Reply;
export type Request =
  | CatalogRequest
  | ReportRequest
  | OverviewRequest
  | DistributionRequest
  | TimelineRequest
  | InspectionRequest
  | WallRequest
  | TableRequest
  | ControlRequest
  | ReplayRequest
  | ReplayedRequest;

/**
 * Tells a view the latest state.
 */
export interface StateMessage {
  type: "state";
  state: RunState;
}
/**
 * The little that is pushed to a view unasked. In a comparison, every position is a step.
 */
export interface RunState {
  kind: "diff" | "run" | "snapshot";
  name: string;
  title: string;
  hasStep: boolean;
  verdict: string;
  findings: Finding[];
  markers: [number, string][];
  position: number;
  status: "detached" | "idle" | "report" | "training";
  cost: number | null;
  bytes: number;
  memory: number;
  thinned: number;
  notices: string[];
  optimizers: OptimizerInfo[];
  segments: Segment[];
  revisions: Revisions;
  controls?: Controls | null;
  batches?: number | null;
  loss?: number | null;
  validation?: number | null;
  comparison?: Comparison;
  replay?: ReplayState;
  job?: Job;
  partial?: boolean;
}
/**
 * A finding. `variables` holds only the first few, and `cause` is an index into the list.
 */
export interface Finding {
  kind: string;
  severity: "error" | "info" | "warning";
  step: number;
  variables: string[];
  message: string;
  advice: string;
  cause?: number | null;
  evidence?: Evidence | null;
}
/**
 * Where the view shows a finding. `position` is its place on the timeline, `frame` that of the
 * frame to open, and `element` a row and column in the picture of its first variable. `rows` and
 * `units` are runs of indices along that variable's first and last axis, with exclusive ends.
 */
export interface Evidence {
  position: number;
  frame?: number | null;
  quantity?: string | null;
  element?: [number, number] | null;
  rows?: [number, number][];
  units?: [number, number][];
}
/**
 * An optimizer's name, and its hyperparameters as text.
 */
export interface OptimizerInfo {
  name: string;
  hyperparameters: [string, string][];
}
/**
 * A stretch of a run. Steps can repeat across segments, and positions cannot.
 */
export interface Segment {
  start: number;
  firstStep: number;
  reason: string;
}
/**
 * Counters that change whenever an answer about that part would.
 */
export interface Revisions {
  catalog: number;
  frames: number;
  series: number;
  model: number;
}
/**
 * What the buttons show. `halt` says why training is paused, and `refusal` why it cannot be.
 */
export interface Controls {
  breakpoints: [number, string][];
  halt: string | null;
  pending: ("pause" | "step" | "stop") | null;
  refusal: string;
  takesOrders?: boolean;
}
/**
 * The runs in a comparison. Each of `differences` is a setting, and its value in each run.
 */
export interface Comparison {
  runs: ComparedRun[];
  differences: [string, string[]][];
}
/**
 * One of the runs in a comparison. One that `has_diverged` does not set the shared scales.
 */
export interface ComparedRun {
  label: string;
  title: string;
  step: number;
  status: string;
  loss?: Course | null;
  validation?: Course | null;
  findings?: Finding[];
  hasDiverged?: boolean;
}
/**
 * Where a series has ended, and its lowest finite value with the step of that.
 *
 * Each noise is the standard error of that value, where the series is long enough to tell.
 */
export interface Course {
  last: number;
  best: number | null;
  bestStep: number | null;
  lastNoise?: number | null;
  bestNoise?: number | null;
}
/**
 * Which positions can be replayed, and how the latest order stands. `snapshot` is the one whose
 * every element is at hand, and `revision` changes with what a replay has brought.
 */
export interface ReplayState {
  note: string;
  spans: [number, number][];
  revision: number;
  job: ReplayProgress | null;
  error: string;
  snapshot: number | null;
  isExact: boolean;
}
/**
 * What a replay is doing, and how many updates of how many are over. `total` may be 0.
 */
export interface ReplayProgress {
  what: string;
  done: number;
  total: number;
}
/**
 * How the process behind a recording stands, and the Unix time of its last write, if known.
 */
export interface Job {
  state:
    | "closed"
    | "cut off"
    | "failed"
    | "finished"
    | "idle"
    | "interrupted"
    | "saved"
    | "silent"
    | "training"
    | "unfollowed";
  written: number | null;
}
/**
 * Sends a saved copy, where the kernel cannot answer while it trains.
 */
export interface CopyMessage {
  type: "copy";
  copy: SavedCopy;
}
/**
 * Enough of a run to show it with no kernel.
 */
export interface SavedCopy {
  state: RunState;
  catalog: Catalog;
  timeline: Timeline;
  inspections: Inspection[];
  overviews: Overview[];
  distributions: Distribution[];
}
/**
 * The variables as they are now, and every quantity that the run has ever had.
 */
export interface Catalog {
  variables: Variable[];
  quantities: string[];
  defaultQuantity: string;
  note: string;
}
/**
 * An entry of the tree. In a diff, `status` says whether it is the same.
 */
export interface Variable {
  path: string;
  layers: string[];
  name: string;
  frozen: boolean;
  sharedWith: string[];
  note: string;
  status: string;
  quantities: string[];
  derived?: string[];
}
/**
 * The series within a span, and what is marked along them.
 */
export interface Timeline {
  start: number;
  end: number;
  lines: Line[];
  omitted: number;
  epochsThinned: boolean;
  epochPositions: Values;
  epochNumbers: Values;
  frames: Values;
  causes?: RateCause[];
  lost?: LostRate[];
  plan?: Plan | null;
}
/**
 * A series on the timeline. Lines of one `row` share a plot. The last four fields are for a
 * comparison, where `second` is set if the run has another line in the same row.
 */
export interface Line {
  row: string;
  name: string;
  variable: string | null;
  sources: ("applied" | "epoch" | "logged" | "mean" | "reported" | "sampled" | "tap")[];
  pooled: boolean;
  positions: Values;
  values: Values;
  changes: Changes | null;
  smoothed?: Smoothed | null;
  run?: number;
  segment?: number;
  label?: string;
  second?: boolean;
}
/**
 * The largest changes of a learning rate that are in view, out of `total`.
 */
export interface Changes {
  positions: Values;
  before: Values;
  after: Values;
  total: number;
  authors?: string[];
}
/**
 * A line's moving average over about `window` of its values.
 */
export interface Smoothed {
  positions: Values;
  values: Values;
  window: number;
}
/**
 * The author `by` of all changes to the series `line` from position `start` to `end`. With no
 * end, it holds up to the next cause.
 */
export interface RateCause {
  line: string;
  start: number;
  end: number | null;
  by: string;
}
/**
 * A rate that `by` set, and that was not applied.
 */
export interface LostRate {
  line: string;
  position: number;
  value: number;
  by: string;
  why: string;
}
/**
 * The rates to come. Each of `epochs` is the position of an epoch's start, and its number.
 */
export interface Plan {
  line: string;
  positions: Values;
  values: Values;
  epochs: Grid;
}
/**
 * A variable's heatmaps at one step. `past` is set where the present would misdescribe them,
 * and `run` in a comparison's report, which holds each run's frames apart.
 */
export interface Inspection {
  variable: string;
  position: number;
  live: boolean;
  panels: Panel[];
  past?: Past;
  run?: number;
}
/**
 * One heatmap. `position` is set if it is from an earlier frame than the rest.
 */
export interface Panel {
  name: string;
  dtype: string;
  meaning: string;
  formula: string;
  signed: boolean;
  layout: Layout;
  stats: Stats;
  tile: Tile;
  course: Distribution | null;
  sampled?: boolean;
  position?: number | null;
  source?: PanelSource;
}
/**
 * A tensor's picture. `rows` and `columns` give each axis' size and stride, outermost first.
 */
export interface Layout {
  kind: "facets" | "filters" | "matrix" | "scalar" | "strip";
  shape: number[];
  rows: [number, number][];
  columns: [number, number][];
  rowName: string;
  columnName: string;
}
/**
 * A tensor's statistics. The first four are over its finite elements.
 */
export interface Stats {
  rms: number;
  max: number;
  min: number;
  mean: number;
  zeros: number;
  nonfinite: number;
}
/**
 * The finite range of each cell of a heatmap. `high` is null where a cell is one element.
 */
export interface Tile {
  window: [number, number, number, number];
  cell: [number, number];
  low: Grid;
  high: Grid | null;
  flags: Grid | null;
}
/**
 * A tensor's spread over time. `quantiles` has the rows 5, 25, 50, 75 and 95 per cent. Where
 * frames are merged, the range covers them all and the rest is from the last.
 */
export interface Distribution {
  variable: string;
  quantity: string;
  positions: Values;
  min: Values;
  max: Values;
  mean: Values;
  quantiles: Grid;
  nonfinite: Values;
  sampled: boolean;
}
/**
 * In a comparison: whose a panel is, under which path, and from which step.
 */
export interface PanelSource {
  run: number;
  variable: string;
  step: number;
}
/**
 * How a variable and its optimizer were at an earlier frame. Early recordings lack the
 * hyperparameters.
 */
export interface Past {
  note: string;
  optimizers: OptimizerInfo[] | null;
}
/**
 * A row per variable and a column per frame, until there are too many. Then a cell shows the
 * extreme of several, and `variables` and `positions` say where that extreme is.
 */
export interface Overview {
  quantity: string;
  stat: "max" | "mean" | "min" | "nonfinite" | "rms" | "zeros";
  paths: string[];
  rowStarts: Values;
  columnPositions: Values;
  values: Grid;
  variables: Grid;
  positions: Grid;
  nonfinite: Grid;
  pooled: boolean;
  sparks: Grid;
  unhealthy: Values;
  sampled?: boolean;
}
/**
 * Answers a request. The view should wait `rest` seconds before it asks the same again.
 */
export interface Reply {
  type: "reply";
  id: string;
  rest: number;
  result?: unknown;
  error?: string;
}
/**
 * Asks for the catalog.
 */
export interface CatalogRequest {
  kind: "catalog";
}
/**
 * Asks for the whole view as the bytes of an HTML file.
 */
export interface ReportRequest {
  kind: "report";
}
/**
 * Asks for one statistic of the variables whose path holds `filter`.
 */
export interface OverviewRequest {
  kind: "overview";
  quantity: string;
  stat: "max" | "mean" | "min" | "nonfinite" | "rms" | "zeros";
  filter: string;
}
/**
 * Asks for a tensor's spread over time.
 */
export interface DistributionRequest {
  kind: "distribution";
  variable: string;
  quantity: string;
}
/**
 * Asks for the series, with the variable's own first. With `whole`, none is pooled.
 */
export interface TimelineRequest {
  kind: "timeline";
  span?: [number, number] | null;
  variable?: string | null;
  whole?: boolean;
}
/**
 * Asks for a variable at the frame nearest to `position` or, with `live`, as it is now.
 */
export interface InspectionRequest {
  kind: "inspection";
  variable: string;
  position?: number | null;
  live?: boolean;
  windows?: [string, [number, number, number, number]][];
  derived?: string | null;
}
/**
 * Asks for `count` heatmaps of up to `cells` cells, among the variables whose path holds
 * `filter`, at the frame nearest to `position` or else the latest.
 */
export interface WallRequest {
  kind: "wall";
  quantity: string;
  filter: string;
  position: number | null;
  first: number;
  count: number;
  cells: number;
}
/**
 * Asks for the table at the frame nearest to `position`, or else at the latest.
 */
export interface TableRequest {
  kind: "table";
  position?: number | null;
}
/**
 * Gives an order, adds a breakpoint on `condition`, or removes the one with `number`.
 */
export interface ControlRequest {
  kind: "control";
  action: "break" | "pause" | "resume" | "step" | "stop" | "unbreak";
  condition?: number | string;
  number?: number;
}
/**
 * Explains the update at `position`, or replays its every element. Or it tries a change from
 * `step` of that position's segment on, or draws the explanation's `cure` with that index.
 */
export interface ReplayRequest {
  kind: "replay";
  action: "cancel" | "close" | "draw" | "elements" | "explain" | "try";
  position?: number;
  cure?: number;
  step?: number;
  updates?: number | null;
  factor?: number | null;
  warmup?: number | null;
  clip?: number | null;
  skip?: number[];
}
/**
 * Asks what the latest replays have brought.
 */
export interface ReplayedRequest {
  kind: "replayed";
}
/**
 * The type of the answer to each kind of request.
 */
export interface Results {
  catalog: Catalog;
  report: Uint8Array<ArrayBuffer>;
  overview: Overview;
  distribution: Distribution;
  timeline: Timeline;
  inspection: Inspection;
  wall: Wall;
  table: Table;
  control: null;
  replay: null;
  replayed: Replayed;
}
/**
 * One quantity of all the variables that have it, at one frame. `panels` are those of the paths
 * from `first` on. `low` and `high` are the finite range of them all.
 */
export interface Wall {
  quantity: string;
  position: number;
  paths: string[];
  first: number;
  panels: Panel[];
  signed: boolean;
  low: number;
  high: number;
}
/**
 * Every variable at one frame. `rms` and `nonfinite` have a row for each of `quantities`, and
 * the latter is NaN where a variable lacks that quantity. Each of `findings` is a kind, its
 * severity, and the index of every path that it names.
 */
export interface Table {
  position: number;
  paths: string[];
  shapes: number[][];
  quantities: string[];
  rms: Grid;
  nonfinite: Grid;
  gradientNorms: Measures;
  updateRatios: Measures;
  findings: [string, "error" | "info" | "warning", number[]][];
}
/**
 * A number for each variable, and the position that it is from: -1 where there is none.
 */
export interface Measures {
  values: Values;
  positions: Values;
}
/**
 * What the latest replays have brought.
 */
export interface Replayed {
  explanation: Explanation | null;
  branch: Branch | null;
}
/**
 * Why an update went wrong. It holds samples, so it is never saved.
 */
export interface Explanation {
  step: number;
  verdict: string;
  layer: string | null;
  samples: Sample[];
  cures: Cure[];
  layers: LayerSizes[];
  healthyStep: number | null;
}
/**
 * A culprit's input, as one plane of grey or three of colour, or else only as text.
 */
export interface Sample {
  caption: string;
  planes: Grid[];
  text: string;
}
/**
 * A change that was tried. `call` is the Python that repeats it.
 */
export interface Cure {
  action: string;
  worked: boolean;
  outcome: string;
  call: string;
  isDrawn: boolean;
}
/**
 * Root mean squares. NaN means that an element is not finite.
 */
export interface LayerSizes {
  layer: string;
  activation: number | null;
  healthyActivation: number | null;
  gradient: number | null;
  healthyGradient: number | null;
}
/**
 * The what-if that is drawn over the timeline, with its last loss and the run's there.
 */
export interface Branch {
  name: string;
  step: number;
  updates: number;
  loss: number | null;
  runLoss: number | null;
  notices: string[];
}
/**
 * All that a report holds. It has many frames' inspections, and some tensors whole.
 */
export interface Archive {
  state: RunState;
  catalog: Catalog;
  timeline: Timeline;
  inspections: Inspection[];
  overviews: Overview[];
  distributions: Distribution[];
  pictures: Picture[];
}
/**
 * A whole tensor, laid out as its heatmap is.
 */
export interface Picture {
  variable: string;
  quantity: string;
  values: Grid;
}
/**
 * What a notebook stores. `copy` holds a saved copy.
 */
export interface Output {
  version: number;
  run: string;
  created: number;
  updated: number;
  comm: string | null;
  answersWhileBusy: boolean;
  copy: Encoded;
}
/**
 * A message as text. Its buffer is in base64.
 */
export interface Encoded {
  body: unknown;
  buffer: string;
}
/**
 * Lists the runs that the kernel can answer for, oldest first.
 */
export interface RunsMessage {
  type: "runs";
  runs: ListedRun[];
}
/**
 * A run that has a view. `run`, `comm` and `created` are those of its output.
 */
export interface ListedRun {
  run: string;
  comm: string;
  created: number;
  places: Place[];
  state: RunState;
}
/**
 * A cell whose latest execution has shown a run, and the Unix time of that.
 */
export interface Place {
  cell: string;
  source: string;
  shown: number;
}
/**
 * A run's output as it would be displayed now, by MIME type.
 */
export interface OutputMessage {
  type: "output";
  data: {};
}
