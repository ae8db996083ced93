"""The tools that collections and globals generate."""

from .descriptions import describe_entity
from .members import MemberDenied, Phase, runs_members
from .released import Released, Releases
from .toolset import build_toolset

__all__ = [
    "MemberDenied",
    "Phase",
    "runs_members",
    "Released",
    "Releases",
    "build_toolset",
    "describe_entity",
]
