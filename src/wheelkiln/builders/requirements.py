"""What a wheel from a project's own backend requires, so that no installer replaces the user's torch."""

from collections.abc import Iterable
from email.message import Message

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from wheelkiln.config.recipe import Recipe
from wheelkiln.model.torch_family import TORCH_EXTRA, goes_with_torch

_ONLY_IF_ASKED = f'extra == "{TORCH_EXTRA}"'


def rewrite_requirements(metadata: Message, recipe: Recipe) -> None:
    kept = requirements_for(recipe, map(str, metadata.get_all("Requires-Dist", ())))
    del metadata["Requires-Dist"]
    for requirement in kept:
        metadata["Requires-Dist"] = requirement
    is_used = any(_ONLY_IF_ASKED in requirement for requirement in kept)
    if is_used and TORCH_EXTRA not in metadata.get_all("Provides-Extra", ()):
        metadata["Provides-Extra"] = TORCH_EXTRA


def requirements_for(recipe: Recipe, declared: Iterable[str]) -> list[str]:
    """The project's own without torch, and the recipe's, which replace those of the same name."""
    replaced = {canonicalize_name(found.name) for text in recipe.requires if (found := _parsed(text))}
    kept = []
    for text in declared:
        if (requirement := _parsed(text)) is None:
            kept.append(text)  # for the audit to report
            continue
        name, marker = canonicalize_name(requirement.name), requirement.marker
        is_optional = "extra" in str(marker)
        if name == "torch" or (name in replaced and not is_optional):
            continue
        if goes_with_torch(requirement) and not is_optional:
            requirement.marker = Marker(f"({marker}) and {_ONLY_IF_ASKED}" if marker else _ONLY_IF_ASKED)
        kept.append(str(requirement))
    return [*kept, *recipe.requires]


def _parsed(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None
