"""A script that imports this before all else starts at once; see zygote.py."""

from tests.support.zygote import stand_in

stand_in()
