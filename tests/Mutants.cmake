# Shows that the tests catch the mistakes that only a GPU or a rare fault would reveal. A mutant is one
# such mistake, and passes only if the tests that it names then fail.
#
# All mutants are in one program, which has changed copies of their sources. In a mutant's
# `replacement`, ORIGINAL stands for the text that is replaced, and MUTANT is true only while that
# mutant is tested.
function(shardkeep_mutant name source original replacement tests)
  if(NOT source IN_LIST sources)
    file(READ ${PROJECT_SOURCE_DIR}/${source} text_of_${source})
    set(sources ${sources} ${source} PARENT_SCOPE)
  endif()
  string(REPLACE MUTANT "IsMutant(\"${name}\")" replacement "${replacement}")
  string(REPLACE ORIGINAL "${original}" replacement "${replacement}")
  string(REPLACE "${original}" "${replacement}" text "${text_of_${source}}")
  if(text STREQUAL text_of_${source})
    message(FATAL_ERROR "${source} no longer has `${original}`. Bring the mutant ${name} up to date.")
  endif()
  set(text_of_${source} "${text}" PARENT_SCOPE)
  add_test(NAME Mutant.${name}
           COMMAND shardkeep_mutants --gtest_filter=${tests} --exit_at_first_failure)
  set_tests_properties(Mutant.${name} PROPERTIES ENVIRONMENT MUTANT=${name} LABELS mutant
    FIXTURES_REQUIRED mutants PASS_REGULAR_EXPRESSION "[0-9]: Failure" TIMEOUT 300)
endfunction()

set(sources "")
set(runs "*/RandomRunTest.*/fake_late")
set(gathers "*/GatherTest.*/fake_late")

shardkeep_mutant(stream_ignores_event common/device/cuda/cuda_stream.cc
  "context_->Note(api_.StreamWaitEvent(" "if (!MUTANT) ORIGINAL"
  "*/DeviceTest.AStreamWaitsForAnothersEvent/fake_late")
shardkeep_mutant(worker_ignores_trainers_fence worker/state/fence_wait.cc
  "!fences->Reached(fence)" "(!MUTANT && ORIGINAL)" ${runs})
shardkeep_mutant(trainer_ignores_workers_fence client/internal/trainer_arena.cc
  "shared_.fences->Wait(fence, *stream_)" "if (!MUTANT) ORIGINAL" ${runs})
shardkeep_mutant(fetch_overwrites_a_slot_in_use client/internal/model_channel.cc
  "arena_->Publish(Plan::FetchFence(slot))" "if (!MUTANT) ORIGINAL" ${gathers})
shardkeep_mutant(skipped_gather_is_not_joined worker/step/gpu_sequencer.cc
  "JoinGathers(due)" "(MUTANT ? absl::OkStatus() : ORIGINAL)" ${gathers})
shardkeep_mutant(collectives_in_swapped_order worker/step/gatherer.cc
  "turn_++" "(ORIGINAL + (MUTANT ? self_ : 0))" ${runs})
shardkeep_mutant(own_abort_is_trusted worker/collectives/nccl/nccl_communicator.cc
  "return clique_->Poll()" "return MUTANT ? absl::OkStatus() : clique_->Poll()"
  "*/CommunicatorTest.AnAbortedCollective*/fake_late")
shardkeep_mutant(peers_abort_is_trusted worker/step/data_plane.cc
  "confirmations_.Await({}).status()" "(MUTANT ? status : ORIGINAL)"
  "GpuPairTest.WeightsThatAPeersAbortHasSpoiltAreNotHandedOut")
shardkeep_mutant(worker_launches_when_it_likes client/internal/model_channel.cc
  "plan_.device() == DeviceKind::kCpu || worker_is_held_up_" "MUTANT || ORIGINAL"
  "*/GpuOrderTest.FirstLaunches*")
shardkeep_mutant(trainer_ignores_its_reduction client/internal/model_channel.cc
  "count > std::max(reduced_, followed_)" "(!MUTANT && ORIGINAL)"
  "*/GpuStepTest.ATrainerGetsFrom*/os_g")
shardkeep_mutant(old_events_are_destroyed worker/step/handover.cc
  "model_.trainers_fences.insert(shared.fences)" "if (!MUTANT) ORIGINAL"
  "GpuResizeTest.TrainersGoOn*")

# Each of these lacks one rule of "Keeping state" in docs/architecture.md.
set(simulation "*/SimulationTest.*")

shardkeep_mutant(vote_before_the_twin_has_the_gradient worker/protocol/shard_lifecycle.cc
  "!current_.state->Ready()" "(!MUTANT && ORIGINAL)" ${simulation})
shardkeep_mutant(one_domain_holds_the_decision worker/protocol/committer.cc
  "return has_witness_ &&" "ORIGINAL !MUTANT &&" ${simulation})
shardkeep_mutant(gradients_go_before_the_outcome worker/protocol/shard_lifecycle.cc
  "{ seen_ = seen" "{ (MUTANT ? current_.state->Drop() : void()), seen_ = seen" ${simulation})
shardkeep_mutant(copies_have_no_step_number worker/protocol/shard_lifecycle.cc
  "if (commit == last_commit_)" "if (commit == (MUTANT ? CommitId{0} : last_commit_))" ${simulation})
shardkeep_mutant(old_decisions_are_accepted worker/protocol/committer.cc
  "if (stopped_)" "if (stopped_ && !MUTANT)" ${simulation})
shardkeep_mutant(one_survivors_commit_is_not_enough server/recovery.cc
  "std::max(commit_id, report.commit_id())" "(MUTANT ? report.commit_id() : ORIGINAL)"
  ${simulation})
shardkeep_mutant(an_evicted_worker_counts common/sharding/layout.cc
  "member.incarnation() == holder.incarnation()" "(MUTANT || ORIGINAL)" ${simulation})
shardkeep_mutant(layout_is_stored_before_it_is_held server/recovery.cc
  "if (!busy.empty())" "if (busy.size() > (MUTANT ? 1 : 0))" ${simulation})
shardkeep_mutant(old_slices_are_freed_first worker/protocol/shard_lifecycle.cc
  "last_commit_ = CommitId{" "(MUTANT ? Set(current_, {}) : void()), ORIGINAL" ${simulation})
shardkeep_mutant(an_early_commit_outlives_a_fault worker/protocol/shard_lifecycle.cc
  "if (state->early())" "if (!MUTANT && state->early())" ${simulation})

# And these lack one rule of "Stopping" or of "Members that misbehave" there.
shardkeep_mutant(silent_members_are_given_up server/job_state.cc
  "leases_.AbsenceOf(rank) >= patience" "(MUTANT || ORIGINAL)" ${simulation})
shardkeep_mutant(a_peers_word_does_not_count server/job_state.cc
  "leases_.Vouch(probe.rank())" "if (!MUTANT) ORIGINAL" "*.AMemberThatAPeerReaches*")
shardkeep_mutant(a_stale_coordinator_is_followed worker/protocol/worker_machine.cc
  "const bool stale =" "ORIGINAL MUTANT ? false :" ${simulation})
shardkeep_mutant(a_disowned_worker_lets_go worker/protocol/worker_machine.cc
  "event.shards == Disowned::Shards::kSafe" "(MUTANT || ORIGINAL)" ${simulation})
shardkeep_mutant(a_worker_exits_with_the_last_copy server/recovery.cc
  "FindLostShard(job_, exiting)" "(!MUTANT && ORIGINAL)" ${simulation})
shardkeep_mutant(a_commit_in_doubt_is_not_saved worker/protocol/rescue_plan.cc
  "holdings.prepared()" "(!MUTANT && ORIGINAL)" ${simulation})
shardkeep_mutant(an_early_commit_is_saved worker/protocol/shard_lifecycle.cc
  "!kept.state->early()" "(MUTANT || ORIGINAL)" ${simulation})
shardkeep_mutant(a_former_member_stops_the_job worker/protocol/shard_lifecycle.cc
  "stored_generation() > layout_generation" "(!MUTANT && ORIGINAL)" ${simulation})
shardkeep_mutant(a_newcomer_is_not_on_probation server/roster.cc
  "set_on_probation(true)" "set_on_probation(!MUTANT)" ${simulation})
shardkeep_mutant(a_hung_trainer_is_awaited server/watchdog.cc
  "trainer.awaited >= limit" "(!MUTANT && ORIGINAL)" ${simulation})
shardkeep_mutant(an_interrupted_trainer_is_heard worker/protocol/attachment_machine.cc
  "from == State::kAttached ? Action::kPass" "MUTANT || ORIGINAL" ${simulation})

add_executable(shardkeep_mutants EXCLUDE_FROM_ALL)
target_link_libraries(shardkeep_mutants PRIVATE test_cases test_main test_simulation test_support)
target_compile_options(shardkeep_mutants PRIVATE -O0)
set_target_properties(shardkeep_mutants PROPERTIES UNITY_BUILD ${SHARDKEEP_UNITY} UNITY_BUILD_BATCH_SIZE 0)
foreach(source IN LISTS sources)
  set(path ${PROJECT_SOURCE_DIR}/${source})
  set(text "#include \"tests/support/mutant.h\"\n${text_of_${source}}")
  file(CONFIGURE OUTPUT mutants/${source} CONTENT "@text@" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  target_sources(shardkeep_mutants PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/mutants/${source})
  # The copies come before the libraries, so the linker never takes a batch that has only originals.
  string(REGEX MATCH "^[a-z]+" top ${source})
  set_source_files_properties(${path} DIRECTORY ${PROJECT_SOURCE_DIR}/${top}
                              PROPERTIES UNITY_GROUP mutated)
endforeach()

add_test(NAME Mutants.Build
         COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target shardkeep_mutants)
set_tests_properties(Mutants.Build PROPERTIES FIXTURES_SETUP mutants LABELS mutant)
# Without this, a mistake in a replacement could make every mutant's tests fail.
add_test(NAME Mutants.NoneChosen COMMAND shardkeep_mutants
         "--gtest_filter=${gathers}:*/GpuStepTest.ATrainerGetsFrom*/os_g:*/SimulationTest.*/0")
set_tests_properties(Mutants.NoneChosen PROPERTIES FIXTURES_REQUIRED mutants LABELS mutant TIMEOUT 120)
