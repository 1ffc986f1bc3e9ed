"""Plain PyTorch for routing rows to experts."""

import torch
from torch import Tensor

from despina.kernels.interface import Router, Routes


def choose_experts(logits: Tensor, router: Router) -> Routes:
    logits, gate = logits.tensor_split([len(router.scales)], dim=1)
    if router.bias is not None:
        logits = logits + router.bias
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    ranking = scores if router.correction is None else scores + router.correction
    if router.num_groups > 1:
        groups = ranking.unflatten(1, (router.num_groups, -1))
        spare = router.num_groups - router.top_groups
        worst = groups.topk(2).values.sum(2).topk(spare, largest=False).indices
        ranking = groups.scatter(1, worst[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf)
    chosen = ranking.flatten(1).topk(router.top_k).indices
    weights = scores.gather(1, chosen)
    if router.renormalise:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights = torch.cat([weights * router.scales[chosen], gate[:, :1].sigmoid()], 1)
    is_ours = (chosen >= router.ours.start) & (chosen < router.ours.stop)
    return Routes((chosen - router.ours.start).where(is_ours, -1).int(), weights)
