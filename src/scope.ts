/** The lifetime of one mounted view: all that it starts ends with it. */

import { effect, signal, untracked } from "@preact/signals-core";

export class Scope {
  /** Whether any of the view is on screen. */
  readonly visible = signal(true);
  /** Whether the view has just been shown, pointed at or used. */
  readonly attended = signal(false);
  private readonly cleanups = new Set<() => void>();
  private disposed = false;

  onDispose(cleanup: () => void): void {
    this.cleanups.add(cleanup);
  }

  effect(run: () => void): void {
    this.onDispose(effect(run));
  }

  /** Runs `react` whenever a signal that `read` reads has changed. */
  watch(read: () => unknown, react: () => void): void {
    this.effect(() => {
      read();
      untracked(react);
    });
  }

  /** Returns the function that cancels it. */
  timeout(milliseconds: number, run: () => void): () => void {
    const timer = setTimeout(() => this.disposed || run(), milliseconds);
    return () => clearTimeout(timer);
  }

  /** Runs once what has been drawn so far is on screen. */
  afterPaint(run: () => void): void {
    requestAnimationFrame(() => this.timeout(0, run));
  }

  listen<E extends Event>(target: EventTarget, type: string, listener: (event: E) => void): void {
    target.addEventListener(type, listener as EventListener, true);
    this.onDispose(() => target.removeEventListener(type, listener as EventListener, true));
  }

  dispose(): void {
    this.disposed = true;
    for (const cleanup of this.cleanups) cleanup();
    this.cleanups.clear();
  }
}
