/** The view as an anywidget, for front ends without the JupyterLab extension. */

import type { AnyWidget } from "@anywidget/types";
import type { Transport } from "../client";
import type { Output } from "../protocol";
import { Choices, mount } from "../view";

const widget: AnyWidget<{ output: Output }> = () => {
  // Each update of the cell's output renders the widget anew.
  const choices = new Choices();
  return {
    render({ model, el }) {
      const transport: Transport = {
        host: "widget",
        send: (content) => model.send(content),
        listen(listener) {
          const receive = (body: unknown, buffers: DataView[]) =>
            listener.message(body, buffers[0]);
          const lose = () => listener.reachable(false);
          model.on("msg:custom", receive);
          model.on("comm_live_update", lose);
          return () => {
            model.off("msg:custom", receive);
            model.off("comm_live_update", lose);
          };
        },
      };
      const view = mount(el, model.get("output"), transport, choices);
      const update = () => view.update(model.get("output"));
      model.on("change:output", update);
      return () => {
        model.off("change:output", update);
        view.dispose();
      };
    },
  };
};

export default widget;
