import torch

ModelNew = torch.nn.Identity
