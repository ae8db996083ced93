"""The marshmallow functions that collections use to describe their fields."""

from .marshmallow.export import as_schema, export_field

__all__ = ["as_schema", "export_field"]
