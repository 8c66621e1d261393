/** A run as the views see it: answered by the kernel when it can, else from the saved copy. */

import { batch, computed, signal } from "@preact/signals-core";
import {
  decode,
  type Kind,
  type Message,
  type Output,
  type Requests,
  type Results,
  type SavedCopy,
  savedCopy,
} from "./protocol";
import { heldFrames, heldInspection } from "./saved";
import { tableFrom, wallFrom } from "./survey";

export interface Transport {
  host: "lab" | "widget" | "report";
  send(content: object): void;
  /** Returns the function that stops listening. */
  listen(listener: Listener): () => void;
}

export interface Listener {
  message(body: unknown, buffer?: ArrayBuffer | ArrayBufferView): void;
  /** The kernel can be reached, or can no longer be. */
  reachable(yes: boolean): void;
}

export interface Answer<K extends Kind> {
  result: Results[K] | null;
  /** Milliseconds to wait before asking the same again. */
  rest: number;
}

/** How much of the user's attention a view has. The kernel sends its state less often to one with less. */
export type Attention = "used" | "seen" | "hidden";

// Longer than a slow training step. A request that outlives it is given up, and asked anew.
const TIMEOUT = 30_000;
const ORDERS: Kind[] = ["control", "report", "replay"];

export class Client {
  readonly copy;
  readonly state;
  readonly connection = signal<"saved" | "live" | "lost">("saved");
  readonly error = signal("");
  readonly refusal = signal("");
  readonly usesCopy;
  /** The position of the newest heatmaps. A saved copy's latest frame may be behind its state. */
  readonly latest;
  private readonly waiting = new Map<string, (reply: Message | null) => void>();
  // Every view of a run hears every reply.
  private readonly prefix = Math.random().toString(36).slice(2);
  private sent = 0;
  private attention: Attention | null = null;
  private readonly stop;

  constructor(
    private output: Output,
    private readonly transport: Transport | null,
  ) {
    this.copy = signal(savedCopy(output));
    this.state = signal(this.copy.value.state);
    this.usesCopy = computed(
      () =>
        this.connection.value !== "live" ||
        (!output.answersWhileBusy && this.state.value.status === "training"),
    );
    this.latest = computed(
      () =>
        (this.usesCopy.value ? heldFrames(this.copy.value).at(-1) : null) ??
        this.state.value.position,
    );
    this.stop = transport?.listen({
      message: (body, buffer) => this.receive(decode(body, buffer)),
      reachable: (yes) => (yes ? this.greet() : this.lose()),
    });
    this.greet();
  }

  update(output: Output): void {
    if (output.updated === this.output.updated) return;
    this.output = output;
    batch(() => {
      this.copy.value = savedCopy(output);
      if (output.comm === null) this.connection.value = "saved";
      if (this.connection.value !== "live") this.state.value = this.copy.value.state;
    });
  }

  /** Whether there are heatmaps of that frame. A saved copy has only a few. */
  holds(position: number): boolean {
    return !this.usesCopy.value || heldFrames(this.copy.value).includes(position);
  }

  async request<K extends Kind>(kind: K, request: Requests[K]): Promise<Answer<K>> {
    if (this.usesCopy.peek()) return { result: this.recall(kind, request), rest: 0 };
    const id = `${this.prefix}-${this.sent++}`;
    const reply = await new Promise<Message | null>((resolve) => {
      const timer = setTimeout(() => this.waiting.get(id)?.(null), TIMEOUT);
      this.waiting.set(id, (message) => {
        clearTimeout(timer);
        this.waiting.delete(id);
        resolve(message);
      });
      this.transport?.send({ kind, id, ...request });
    });
    if (reply?.type !== "reply") return { result: null, rest: 0 };
    // A refused order stays on show until the next one: plots are answered in between.
    this[ORDERS.includes(kind) ? "refusal" : "error"].value = reply.error ?? "";
    return { result: (reply.result ?? null) as Results[K] | null, rest: reply.rest * 1000 };
  }

  /** Call it in an effect, since it reads the connection. */
  attend(level: Attention): void {
    // A kernel that has just come within reach must be told anew.
    const told = this.connection.value === "live" ? level : null;
    if (told === this.attention) return;
    this.attention = told;
    if (told && this.transport?.host !== "report")
      this.transport?.send({ kind: "attention", view: this.prefix, level });
  }

  dispose(): void {
    this.attend("hidden");
    this.stop?.();
    this.giveUp();
  }

  private recall<K extends Kind>(kind: K, request: Requests[K]): Results[K] | null {
    const copy = this.copy.peek();
    if (kind === "timeline") return { ...copy.timeline, frames: heldFrames(copy) } as Results[K];
    if (kind !== "inspection") return fromCopy(copy, kind, request);
    return heldInspection(copy, request as Requests["inspection"]) as Results[K] | null;
  }

  private greet(): void {
    this.transport?.send({ kind: "hello", host: this.transport.host });
  }

  private lose(): void {
    batch(() => {
      if (this.connection.value === "live") this.connection.value = "lost";
      // The plots fall back on the copy, so the words above them must too.
      this.state.value = this.copy.value.state;
    });
    this.giveUp();
  }

  private giveUp(): void {
    for (const resolve of [...this.waiting.values()]) resolve(null);
  }

  private receive(message: Message): void {
    if (message.type === "reply") this.waiting.get(message.id)?.(message);
    else if (message.type === "copy") this.copy.value = message.copy;
    else {
      batch(() => {
        this.state.value = message.state;
        this.connection.value = "live";
      });
    }
  }
}

export function fromCopy<K extends Kind>(
  copy: SavedCopy,
  kind: K,
  request: Requests[K],
): Results[K] | null {
  const answers: { [Each in Kind]: (asked: Requests[Each]) => Results[Each] | undefined } = {
    control: () => null,
    replay: () => null,
    replayed: () => undefined,
    report: () => undefined,
    catalog: () => copy.catalog,
    timeline: () => copy.timeline,
    wall: (asked) => wallFrom(copy, asked),
    table: (asked) => tableFrom(copy, asked),
    inspection: ({ variable }) => copy.inspections.find((each) => each.variable === variable),
    overview: ({ quantity, stat }) =>
      copy.overviews.find((each) => each.quantity === quantity && each.stat === stat),
    distribution: ({ variable, quantity }) =>
      copy.distributions.find((each) => each.variable === variable && each.quantity === quantity),
  };
  return answers[kind](request) ?? null;
}
