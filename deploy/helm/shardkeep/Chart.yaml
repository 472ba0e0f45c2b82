apiVersion: v2
name: shardkeep
description: A Shardkeep coordinator, a training job, or both
version: 0.1.0
appVersion: 0.1.0
# For backoffLimitPerIndex.
kubeVersion: ">=1.29.0-0"
