"""Let an activation overwrite its input, if that is fresh memory which nothing else reads.

relu(conv(x))    ->    relu_(conv(x))
"""

from freezecli.passes.editor import Editor, Varies

# With the settings that each takes after its input.
IN_PLACE = {"relu": (), "relu6": (), "silu": (), "hardswish": (), "hardtanh": ("min_val", "max_val")}


def reuse_memory(editor: Editor) -> int:
    changed = 0
    for call in editor.calls():
        name = editor.name(call)
        if name not in IN_PLACE or editor.writes(call):
            continue
        [value] = editor.operands(call)["self"]
        settings = [editor.settings(call)[key] for key in IN_PLACE[name]]
        if editor.owns(call, value) and Varies not in settings:
            editor.replace(call, editor.insert(call, f"aten::{name}_", value, *settings))
            changed += 1
    return changed
