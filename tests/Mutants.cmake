# Shows that the tests catch the mistakes that only a GPU would otherwise reveal. Each mutant is the
# test program with one source changed, and passes only if the tests named then fail.
function(shardkeep_mutant name source original changed tests)
  set(path ${PROJECT_SOURCE_DIR}/${source})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  string(REPLACE "${original}" "${changed}" mutated "${text}")
  if(mutated STREQUAL text)
    message(FATAL_ERROR "${source} no longer has `${original}`. Bring the mutant ${name} up to date.")
  endif()
  # An object comes before the libraries, so the linker never takes the original.
  file(CONFIGURE OUTPUT mutants/${name}.cc CONTENT "@mutated@" @ONLY)
  add_executable(mutant_${name} ${CMAKE_CURRENT_BINARY_DIR}/mutants/${name}.cc)
  target_link_libraries(mutant_${name} PRIVATE test_cases test_support)
  target_compile_options(mutant_${name} PRIVATE -O0)
  add_test(NAME Mutant.${name}
           COMMAND mutant_${name} --gtest_filter=${tests} --exit_at_first_failure)
  set_tests_properties(Mutant.${name} PROPERTIES
    PASS_REGULAR_EXPRESSION "[0-9]: Failure" TIMEOUT 120)
endfunction()

set(story "*/StoryTest.*/fake_late")
set(gathers "*/GatherTest.*/fake_late")

shardkeep_mutant(stream_ignores_event worker/device/cuda/cuda_stream.cc
  "context_->Note(api_.StreamWaitEvent(" "if (false) context_->Note(api_.StreamWaitEvent("
  "*/DeviceTest.AStreamWaitsForAnothersEvent/fake_late")
shardkeep_mutant(worker_ignores_trainers_fence worker/fence_wait.cc
  "!fences->Reached(fence)" "false" ${story})
shardkeep_mutant(trainer_ignores_workers_fence client/trainer_arena.cc
  "shared_.fences->Wait(fence, *stream_)" "" ${story})
shardkeep_mutant(fetch_overwrites_a_slot_in_use client/model_channel.cc
  "arena_->Publish(plan_.FetchFence(slot))" "" ${gathers})
shardkeep_mutant(skipped_gather_is_not_joined worker/step_driver.cc
  "JoinGathers(gathers_.Tick())" "gathers_.Tick()" ${gathers})
shardkeep_mutant(collectives_in_swapped_order worker/gatherer.cc
  "turn_++ %" "(turn_++ + self_) %" ${story})
shardkeep_mutant(own_abort_is_trusted worker/collectives/nccl/nccl_communicator.cc
  "return clique_->Poll()" "return absl::OkStatus()"
  "*/CommunicatorTest.AnAbortedCollective*/fake_late")
shardkeep_mutant(peers_abort_is_trusted worker/commit.cc
  "SK_RETURN_IF_ERROR(context_.Confirm())" "context_.generation.Drain()"
  "GpuPairTest.WeightsThatAPeersAbortHasSpoiltAreNotHandedOut")
