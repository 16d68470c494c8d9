"""Train low-rank adapters on two frozen Q4_K layers. A gradient crosses the second."""

import kukri
import torch
from kukri.torch import Linear
from torch import Tensor, nn


class Adapted(nn.Module):
    def __init__(self, base: Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
first, second = (Linear(kukri.quantize(torch.randn(256, 256) / 16, "q4_k")) for _ in range(2))
model = nn.Sequential(Adapted(first), nn.SiLU(), Adapted(second)).to(device)

x, target = torch.randn(2, 8, 256, device=device)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(31):
    loss = nn.functional.mse_loss(model(x), target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
