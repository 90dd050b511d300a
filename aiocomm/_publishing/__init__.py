"""Pushing objects, such as a model's weights, to subscribers that come and go."""

from aiocomm._publishing.ends import Publisher, Subscriber

__all__ = ["Publisher", "Subscriber"]
