site_name: Shardkeep
site_dir: build/site
theme: readthedocs
use_directory_urls: false
hooks: [tools/manual.py]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - Start: [index.md, install.md, tutorial.md, migrating.md, concepts.md]
  - Frameworks:
      [pytorch.md, loops.md, optimizers.md, meshes.md, huggingface.md, lightning.md, trainers.md, paddle.md, cpp-client.md]
  - State: [faults.md, steps.md, tracking.md, checkpoints.md, subscribers.md]
  - Operations:
      [sizing.md, performance.md, gpu.md, operating.md, hosts.md, kubernetes.md, monitoring.md, security.md, troubleshooting.md]
  - Reference: [python.md, commands.md, metrics.md, changelog.md]
  - Internals: [architecture.md, rig.md, contributing.md]
