import { batch, computed } from "@preact/signals-core";
import type { Finding } from "../protocol";
import type { Scope } from "../scope";
import { isAmiss, type Model } from "../state";
import { el, region, setText } from "./dom";

const SIGNS = { error: "✕", warning: "!", info: "i" };

export function findings(scope: Scope, model: Model): HTMLElement {
  const [verdict, list] = [el("p", "sv-verdict"), el("ul", "sv-finding-list")];
  const element = region("Findings", "sv-findings", verdict, list);
  // The inspector explains an empty slot list in the place where the slots would be.
  const listed = computed(() =>
    JSON.stringify(model.state.value.findings.filter(({ kind }) => kind !== "no-slots")),
  );
  scope.effect(() => setText(verdict, model.state.value.verdict));
  scope.effect(() => {
    const found = JSON.parse(listed.value) as Finding[];
    list.replaceChildren(...found.map((finding) => item(model, finding)));
    element.hidden = found.length === 0 && !model.state.peek().verdict;
  });
  return element;
}

function item(model: Model, { kind, severity, variables: [path], message, advice }: Finding) {
  const sign = el(
    "span",
    "sv-sign",
    { title: severity, "data-severity": severity },
    SIGNS[severity],
  );
  const text = el(
    "span",
    "",
    {},
    el("strong", "", {}, kind),
    ` ${message} `,
    el("span", "sv-muted", {}, advice),
  );
  if (path === undefined) return el("li", "", {}, el("div", "sv-finding", {}, sign, text));
  const link = el("a", "sv-finding", { href: "#", title: `Show ${path}` }, sign, text);
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const within = model.catalog.value.variables.filter((each) =>
      `${each.path}/`.startsWith(`${path}/`),
    );
    batch(() => {
      model.choices.filter.value = "";
      model.choices.variable.value = (within.find(isAmiss) ?? within[0])?.path ?? null;
    });
  });
  return el("li", "", {}, link);
}
