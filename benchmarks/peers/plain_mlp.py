"""A job's MLP in a loop written by hand: plain, or under torchrun with `fully_shard`.

Its arguments are `cpu` or `cuda`, and the job's spec. It saves nothing, and prints its figures.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.peaks import resident_peak
from trainport.spec import ResolvedSpec
from trainport_worker.data.synthetic import generate
from trainport_worker.runtime.seeds import epoch_order


def main(device: str, spec: ResolvedSpec) -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if device == "cuda":
        torch.cuda.set_device(rank)
    inputs, targets = (tensor.to(device) for tensor in generate(spec.dataset))
    torch.manual_seed(spec.seed)
    layers, width = [], inputs.shape[1]
    for hidden in spec.model.hidden:
        layers += [nn.Linear(width, hidden), nn.ReLU(inplace=True)]
        width = hidden
    model = nn.Sequential(*layers, nn.Linear(width, spec.dataset.classes))
    if ranks > 1:
        mesh = init_device_mesh(device, (ranks,))
        for unit in (*layers[::2], model):
            fully_shard(unit, mesh=mesh).set_force_sum_reduction_for_comms(True)
    else:
        model.to(device)
    options = spec.optimizer.model_dump(exclude={"name"})
    optimizer = torch.optim.AdamW(model.parameters(), **options, fused=True)
    losses, seconds = [], []
    for epoch in range(1, spec.epochs + 1):
        began, total = time.perf_counter(), torch.zeros((), device=device)
        for batch in epoch_order(len(inputs), spec.seed, epoch).split(spec.batch_size):
            rows = batch.chunk(ranks)[rank]
            loss = nn.functional.cross_entropy(model(inputs[rows]), targets[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.detach() * len(rows)
        if ranks > 1:
            dist.all_reduce(total)
        losses.append(total.item() / len(inputs))
        seconds.append(time.perf_counter() - began)
    measured = {"losses": losses, "seconds": seconds, "peak_bytes": resident_peak(os.getpid())}
    os.write(1, json.dumps(measured).encode() + b"\n")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], ResolvedSpec.model_validate_json(sys.argv[2]))
