"""The tools that collections and globals generate."""

from .descriptions import describe_entity
from .released import Released, Releases
from .tools import crud_tools

__all__ = ["Released", "Releases", "crud_tools", "describe_entity"]
