shardkeep_library(shardkeep_collectives
  SOURCES collectives/cross_group_all_reduce.cc collectives/gloo_link.cc
          collectives/half_reduction.cc collectives/host_communicator.cc collectives/shm_link.cc
          collectives/nccl/clique.cc collectives/nccl/nccl_communicator.cc
          collectives/nccl/real_api.cc collectives/neighbours.cc collectives/topology.cc
  PUBLIC shardkeep_device
  PRIVATE absl::cleanup gloo ${CMAKE_DL_LIBS})

shardkeep_library(shardkeep_worker
  SOURCES
    base/flags.cc base/interval_set.cc base/metrics.cc base/stage.cc base/timeline.cc
    protocol/attachment_machine.cc protocol/committer.cc protocol/rescue_plan.cc
    protocol/shard_lifecycle.cc protocol/worker_machine.cc
    state/claims.cc state/fence_wait.cc state/host_updater.cc state/pending_writes.cc
    state/restore_point.cc state/shard.cc state/shard_store.cc state/state_runs.cc
    state/updater.cc state/versioned_reader.cc
    peers/barrier_tree.cc peers/layout_source.cc peers/membership.cc peers/model_members.cc
    peers/negotiation.cc peers/peer_group.cc peers/peer_reader.cc peers/registration.cc
    peers/small_collective_client.cc peers/small_collective_server.cc peers/state_mover.cc
    peers/replay_log.cc peers/vote_tree.cc
    checkpoint/choice.cc checkpoint/destinations.cc checkpoint/direct_save.cc
    checkpoint/lineage_table.cc checkpoint/loader.cc checkpoint/saver.cc checkpoint/shard_writer.cc
    checkpoint/snapshot.cc checkpoint/writer.cc
    feed/publication.cc feed/publisher.cc
    step/commit.cc step/cross_stage_sync.cc step/data_plane.cc step/fetcher.cc step/gatherer.cc
    step/gpu_sequencer.cc step/handover.cc step/keep.cc step/reducer.cc step/replicator.cc
    step/reshard_channel.cc step/sequencer.cc step/start.cc step/step_driver.cc
    step/queries.cc step/router.cc step/trainer_endpoint.cc
    service/embedded_channel.cc service/model_keeping.cc service/model_runtime.cc
    service/model_table.cc service/peer_service.cc service/rescue.cc service/shard_fetch.cc
    service/trainer_attachment.cc service/trainer_service.cc service/trainer_session.cc
    service/worker.cc
  PUBLIC shardkeep_collectives prometheus-cpp::core
  PRIVATE shardkeep_checkpoint shardkeep_http shardkeep_program shardkeep_rpc absl::cleanup)

shardkeep_program(shardkeep-worker SOURCES service/main.cc PRIVATE shardkeep_worker grpc_reflection)
