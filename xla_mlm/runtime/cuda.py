"""Plain PyTorch on GPUs, one to a process."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from xla_mlm.errors import UserError
from xla_mlm.runtime.accelerators import RuntimeSettings
from xla_mlm.runtime.base import Runtime, sum_as_one
from xla_mlm.runtime.group import Group
from xla_mlm.runtime.topology import Topology


class CudaRuntime(Runtime):
    def __init__(self, settings: RuntimeSettings, topology: Topology, group: Group) -> None:
        asked, present = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
        if asked > present:
            raise UserError(f"{asked} processes were started, but this host has {present} GPUs. Start {present}.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
        if group.store is not None and not dist.is_initialized():
            dist.init_process_group("nccl", store=group.store, rank=group.rank, world_size=group.size)
        super().__init__(settings, device, topology, group)

    def wait(self) -> None:
        torch.cuda.synchronize()

    def sum_across_replicas(self, tensors: list[Tensor]) -> None:
        if self.topology.replicas > 1:
            sum_as_one(tensors, dist.all_reduce)
