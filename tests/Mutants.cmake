# Shows that the tests catch the mistakes that only a GPU or a rare fault would reveal. Each mutant is the
# test program with one source changed, and passes only if the tests named then fail.
function(shardkeep_mutant name source original changed tests)
  set(path ${PROJECT_SOURCE_DIR}/${source})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REPLACE "${original}" "${changed}" mutated "${text}")
  if(mutated STREQUAL text)
    message(FATAL_ERROR "${source} no longer has `${original}`. Bring the mutant ${name} up to date.")
  endif()
  # An object comes before the libraries, so the linker never takes the original, unless that is
  # in a batch with others.
  string(REGEX MATCH "^[a-z]+" part ${source})
  set_source_files_properties(${path} DIRECTORY ${PROJECT_SOURCE_DIR}/${part}
                              PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  file(CONFIGURE OUTPUT mutants/${name}.cc CONTENT "@mutated@" @ONLY)
  add_executable(mutant_${name} ${CMAKE_CURRENT_BINARY_DIR}/mutants/${name}.cc)
  target_link_libraries(mutant_${name} PRIVATE ${mutant_objects} test_main)
  target_compile_options(mutant_${name} PRIVATE -O0)
  add_test(NAME Mutant.${name}
           COMMAND mutant_${name} --gtest_filter=${tests} --exit_at_first_failure)
  set_tests_properties(Mutant.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "[0-9]: Failure" TIMEOUT 120)
endfunction()

set(mutant_objects test_cases test_support)
set(story "*/StoryTest.*/fake_late")
set(gathers "*/GatherTest.*/fake_late")

shardkeep_mutant(stream_ignores_event common/device/cuda/cuda_stream.cc
  "context_->Note(api_.StreamWaitEvent(" "if (false) context_->Note(api_.StreamWaitEvent("
  "*/DeviceTest.AStreamWaitsForAnothersEvent/fake_late")
shardkeep_mutant(worker_ignores_trainers_fence worker/state/fence_wait.cc
  "!fences->Reached(fence)" "false" ${story})
shardkeep_mutant(trainer_ignores_workers_fence client/internal/trainer_arena.cc
  "shared_.fences->Wait(fence, *stream_)" "" ${story})
shardkeep_mutant(fetch_overwrites_a_slot_in_use client/internal/model_channel.cc
  "arena_->Publish(Plan::FetchFence(slot))" "" ${gathers})
shardkeep_mutant(skipped_gather_is_not_joined worker/step/gpu_sequencer.cc
  "return JoinGathers(due)" "return absl::OkStatus()" ${gathers})
shardkeep_mutant(collectives_in_swapped_order worker/step/gatherer.cc
  "turn_++ %" "(turn_++ + self_) %" ${story})
shardkeep_mutant(own_abort_is_trusted worker/collectives/nccl/nccl_communicator.cc
  "return clique_->Poll()" "return absl::OkStatus()"
  "*/CommunicatorTest.AnAbortedCollective*/fake_late")
shardkeep_mutant(peers_abort_is_trusted worker/step/data_plane.cc
  "confirmations_.Await({}).status()" "status"
  "GpuPairTest.WeightsThatAPeersAbortHasSpoiltAreNotHandedOut")
shardkeep_mutant(worker_launches_when_it_likes client/internal/model_channel.cc
  "plan_.device() == DeviceKind::kCpu || worker_is_held_up_" "true"
  "*/GpuOrderTest.FirstLaunches*")
shardkeep_mutant(trainer_ignores_its_reduction client/internal/model_channel.cc
  "count > std::max(reduced_, followed_)" "false" "*/GpuStepTest.ATrainerGetsFrom*/os_g")
shardkeep_mutant(old_events_are_destroyed worker/step/handover.cc
  "model_.trainers_fences.insert(shared.fences)" "" "GpuResizeTest.TrainersGoOn*")

# Each of these lacks one rule of "Keeping state" in docs/architecture.md.
set(mutant_objects test_simulation)
set(simulation "*/SimulationTest.*")

shardkeep_mutant(vote_before_the_twin_has_the_gradient worker/protocol/shard_lifecycle.cc
  "!current_.state->Ready()" "false" ${simulation})
shardkeep_mutant(one_domain_holds_the_decision worker/protocol/committer.cc
  "return has_witness_ &&" "return false &&" ${simulation})
shardkeep_mutant(gradients_go_before_the_outcome worker/protocol/shard_lifecycle.cc
  "{ seen_ = seen" "{ current_.state->Drop(), seen_ = seen" ${simulation})
shardkeep_mutant(copies_have_no_step_number worker/protocol/shard_lifecycle.cc
  "if (commit == last_commit_)" "if (commit == CommitId{0})" ${simulation})
shardkeep_mutant(old_decisions_are_accepted worker/protocol/committer.cc
  "if (stopped_)" "if (false)" ${simulation})
shardkeep_mutant(one_survivors_commit_is_not_enough server/recovery.cc
  "std::max(commit_id, commit_report.commit_id())" "commit_report.commit_id()" ${simulation})
shardkeep_mutant(an_evicted_worker_counts server/recovery.cc
  " && member.incarnation() == holder.incarnation()" "" ${simulation})
shardkeep_mutant(layout_is_stored_before_it_is_held server/recovery.cc
  "if (!busy.empty())" "if (busy.size() > 1)" ${simulation})
shardkeep_mutant(old_slices_are_freed_first worker/protocol/shard_lifecycle.cc
  "last_commit_ = CommitId{" "Set(current_, {}), last_commit_ = CommitId{" ${simulation})
