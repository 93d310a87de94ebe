"""A plain PyTorch loop. Run it with `python`, or with `torchrun --nproc-per-node 2`."""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainvitals import Agent

distributed = "RANK" in os.environ
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if distributed:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
features = torch.randn(8192, 32)
data = TensorDataset(features, features.sum(1, keepdim=True))
loader = DataLoader(data, batch_size=64, sampler=DistributedSampler(data) if distributed else None)
model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
model.to(device)
net = torch.nn.parallel.DistributedDataParallel(model) if distributed else model
optimizer = torch.optim.Adam(net.parameters())

with Agent() as agent:
    agent.watch(net, optimizer)
    for _epoch in range(3):
        for inputs, targets in agent.steps(loader):
            loss = torch.nn.functional.mse_loss(net(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            agent.log({"loss": loss})

if distributed:
    dist.destroy_process_group()
