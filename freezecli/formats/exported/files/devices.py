"""Move a program to another device, by editing its JSON."""

import torch

from freezecli.formats.exported.files.document import Json, graphs_in

KEYWORD = 2  # the kind of an argument that is passed by name


def move_devices(program: Json, device: torch.device) -> bool:
    """Move what was on the model's own device, and say if any was not a CPU. Deliberate CPU tensors stay."""
    graphs = list(graphs_in(program["graph_module"]["graph"]))
    nodes = [node for graph in graphs for node in graph["nodes"]]
    devices = [tensor["device"] for graph in graphs for tensor in graph["tensor_values"].values()]
    devices += [each["arg"]["as_device"] for node in nodes for each in node["inputs"] if "as_device" in each["arg"]]
    elsewhere = [each for each in devices if each["type"] != "cpu"]
    old = elsewhere[0]["type"] if elsewhere else "cpu"
    for node in nodes if old != device.type else ():
        if node["target"].endswith(".wrap_with_autocast"):
            # A region that acted on the model goes on acting, and one for the other kind of device stays idle.
            named = node["inputs"][0]["arg"]
            named["as_string"] = {old: device.type, device.type: old}.get(named["as_string"], named["as_string"])
        elif not elsewhere and _makes_a_tensor_on_the_default_device(node):
            place = {"as_device": {"type": device.type, "index": device.index}}
            node["inputs"].append({"name": "device", "arg": place, "kind": KEYWORD})
    for saved in elsewhere or devices:
        saved.update(type=device.type, index=device.index)
    return bool(elsewhere)


def _makes_a_tensor_on_the_default_device(node: Json) -> bool:
    """As `torch.ops.aten.ones([2])` does, which would stay on the CPU."""
    kinds = [kind for argument in node["inputs"] for kind in argument["arg"]]
    is_placed = any("tensor" in kind for kind in kinds) or any(each["name"] == "device" for each in node["inputs"])
    makes_one = any("as_tensor" in output for output in node["outputs"])
    return node["target"].startswith("torch.ops.aten.") and makes_one and not is_placed
