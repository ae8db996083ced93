"""The tools that collections and globals generate."""

from .collection_tools import crud_tools
from .descriptions import describe_entity
from .released import Released, Releases

__all__ = ["Released", "Releases", "crud_tools", "describe_entity"]
