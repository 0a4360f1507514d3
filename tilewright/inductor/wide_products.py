"""Has cuBLAS write a product as float32, where a kernel of its own would otherwise only widen it.

    product = mm(a, b)              # bfloat16          product = mm(a, b, float32)
    turned = permute(product)                      →    turned = permute(product)
    return turned.to(float32)                           return turned

Under autocast every weight's gradient ends like this. The result is no longer rounded to 16 bits on the way, just as a
value is not that stays inside one of Inductor's kernels.

A float16 product is left alone. PyTorch refuses to widen one while `allow_fp16_accumulation` is on, which neither a
guard nor a cache's key records, and its overflow to infinity is what a gradient scaler looks for.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ..runtime.pytorch import internals

aten = torch.ops.aten
_VIEWS = (aten.permute.default, aten.view.default)


def _library_can_widen(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _way_from_product(cast: Node) -> list[Node]:
    """The product and the views of it that lead to `cast`, if nothing else reads any of them."""
    way = cast.all_input_nodes[:1]
    while way[0].target in _VIEWS:
        way.insert(0, way[0].all_input_nodes[0])
    return way if way[0].target is aten.mm.default and all(len(node.users) == 1 for node in way) else []


def _only_leaves(node: Node) -> bool:
    """Any other reader would take the cast into its own kernel, and is better off reading 16 bits."""
    return all(user.op == "output" or (user.target in _VIEWS and _only_leaves(user)) for user in node.users)


def widen_products(module: GraphModule) -> None:
    """In place. Under `max-autotune` a template can take the cast as its epilogue, so the graph is left alone. So it is
    for Inductor's optional fusions of products, which take every `mm` to have two arguments."""
    config = internals.config
    if config.emulate_precision_casts or config.max_autotune or config.max_autotune_gemm:
        return
    if config.post_grad_fusion_options:
        return
    for cast in module.graph.find_nodes(op="call_function", target=torch.ops.prims.convert_element_type.default):
        way = _way_from_product(cast)
        if not way or cast.args[1] != torch.float32 or not _only_leaves(cast):
            continue
        product, narrow = way[0], way[0].meta["val"]
        if narrow.dtype != torch.bfloat16 or not _library_can_widen(narrow.device):
            continue
        product.target, product.args = aten.mm.dtype, (*product.args, torch.float32)
        for node in way:
            value = node.meta["val"]
            with value.fake_mode:
                node.meta["val"] = value.new_empty_strided(value.shape, value.stride(), dtype=torch.float32)
            node.meta.pop("tensor_meta", None)
        cast.replace_all_uses_with(way[-1])
        module.graph.erase_node(cast)
        module.recompile()
