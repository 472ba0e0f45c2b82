"""Runs Lightning's Trainer on Shardkeep. docs/lightning.md is the guide."""

from shardkeep.lightning._strategy import ShardkeepStrategy

__all__ = ["ShardkeepStrategy"]
