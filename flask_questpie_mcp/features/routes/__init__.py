"""Tools that call the app's own views, through an in-process request."""

from .declarations import RouteDeclaration, RouteOptions, declare_route
from .route_tools import route_tools

__all__ = ["RouteDeclaration", "RouteOptions", "declare_route", "route_tools"]
