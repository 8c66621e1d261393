import { signal } from "@preact/signals-core";
import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { Client } from "../../src/client";
import { feed } from "../../src/feed";
import { Scope } from "../../src/scope";
import { settled } from "../../src/settled";
import stored from "../fixtures/output-v1.json";

beforeEach(() => vi.useFakeTimers());
afterEach(() => {
  vi.useRealTimers();
  vi.unstubAllGlobals();
});

function training() {
  const sent = [];
  let listener = null;
  const client = new Client(stored, {
    host: "lab",
    send: (content) => content.id && sent.push(content),
    listen: (given) => {
      listener = given;
      return () => {};
    },
  });
  const state = { ...client.state.value, status: "training", revisions: { frames: 99 } };
  listener.message({ type: "state", state });
  const [scope, variable, step] = [new Scope(), signal("a"), signal(0)];
  const result = feed(
    scope,
    client,
    "inspection",
    () => ({ variable: variable.value }),
    () => step.value,
    true,
  );
  const answer = async (index, rest = 0) => {
    listener.message({ type: "reply", id: sent[index].id, rest, result: sent[index].variable });
    await vi.advanceTimersByTimeAsync(0);
  };
  return { sent, scope, variable, step, result, answer, listener };
}

test("training's changes make no backlog, and wait as long as the kernel asks", async () => {
  const { sent, step, answer } = training();
  for (let count = 0; count < 100; count++) step.value++;
  expect(sent).toHaveLength(1);
  await answer(0, 2);
  await vi.advanceTimersByTimeAsync(1900);
  expect(sent).toHaveLength(1);
  await vi.advanceTimersByTimeAsync(200);
  expect(sent).toHaveLength(2);
});

test("a view in use rests a tenth as long", async () => {
  const { sent, scope, step, answer } = training();
  scope.attended.value = true;
  step.value++;
  await answer(0, 2);
  await vi.advanceTimersByTimeAsync(190);
  expect(sent).toHaveLength(1);
  await vi.advanceTimersByTimeAsync(20);
  expect(sent).toHaveLength(2);
});

test("a click does not wait, and a late answer does not undo it", async () => {
  const { variable, result, answer } = training();
  variable.value = "b";
  await answer(1);
  await answer(0);
  expect(result.value).toBe("b");
});

test("a hidden view asks for nothing until it is seen again", async () => {
  const { sent, scope, step, answer } = training();
  await answer(0);
  scope.visible.value = false;
  step.value++;
  await vi.advanceTimersByTimeAsync(5000);
  expect(sent).toHaveLength(1);
  scope.visible.value = true;
  expect(sent).toHaveLength(2);
});

test("when the kernel is lost, the saved copy answers", async () => {
  const { variable, result, listener } = training();
  variable.value = "head/kernel";
  listener.reachable(false);
  await vi.advanceTimersByTimeAsync(0);
  expect(result.value.panels.map((panel) => panel.name)).toEqual([
    "weight",
    "momentum",
    "velocity",
  ]);
});

test("other requests wait until a click's answer is on screen, but not for a lost one", async () => {
  vi.stubGlobal("requestAnimationFrame", (run) => setTimeout(run, 16));
  const [chosen, answered] = [signal("a"), signal("a")];
  const opened = settled(new Scope(), chosen, () => answered.value);
  const after = async (milliseconds) => {
    await vi.advanceTimersByTimeAsync(milliseconds);
    return opened.value;
  };
  chosen.value = "b";
  expect(await after(50)).toBe("a");
  answered.value = "b";
  expect([await after(10), await after(10)]).toEqual(["a", "b"]);
  chosen.value = "c";
  expect([await after(240), await after(20)]).toEqual(["b", "c"]);
});

test("the kernel hears each change of attention once, and again after a reconnection", () => {
  const [told, level, scope] = [[], signal("used"), new Scope()];
  let listener = null;
  const client = new Client(stored, {
    host: "lab",
    send: (content) => content.kind === "attention" && told.push(content.level),
    listen: (given) => {
      listener = given;
      return () => {};
    },
  });
  const push = () => listener.message({ type: "state", state: { ...client.state.value } });
  scope.effect(() => client.attend(level.value));
  expect(told).toEqual([]);
  push();
  push();
  level.value = "seen";
  listener.reachable(false);
  push();
  scope.dispose();
  client.dispose();
  expect(told).toEqual(["used", "seen", "seen", "hidden"]);
});
