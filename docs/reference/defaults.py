"""An extension of griffe, which reads the source for the API reference."""

from typing import Any

import griffe


class PlainDefaults(griffe.Extension):
    """Show a config field's `setting(default, rules)` as its default alone."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if isinstance(attr.value, griffe.ExprCall) and str(attr.value.function) == "setting":
            attr.value = attr.value.arguments[0]
