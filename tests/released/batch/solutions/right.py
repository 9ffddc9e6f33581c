import torch
from helper import twice


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return twice(x)
