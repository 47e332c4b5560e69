// A dry run's estimate of the memory on each device, and what to change if it does not fit.

import { h } from "../dom.js";
import { bytes, count } from "../format.js";
import { card, figures } from "../widgets.js";

export function memoryCard(memory) {
  const { bytes_per_device, device_bytes, activations, advice } = memory;
  const sizes = figures(
    ["Peak", bytes(bytes_per_device), device_bytes && `of ${bytes(device_bytes)}`],
    ["Weights", bytes(memory.weights)],
    ["Gradients", bytes(memory.gradients)],
    ["Optimizer", bytes(memory.optimizer)],
    ["Activations", activations === null ? "unknown" : bytes(activations)],
  );
  const recomputes = memory.activation_checkpointing ? " and activation checkpointing" : "";
  const setting = `Estimated for ${memory.strategy} on ${count(memory.devices)}, with micro-batches of ${count(memory.micro_batch_size)}${recomputes}.`;
  const changes = advice.length > 0 && [h("p", "Any one of these would help:"), h("ul", advice.map((each) => h("li", each)))];
  return card("Memory on each device", h("div.stack.padded", sizes, h("p.muted", setting), changes));
}
