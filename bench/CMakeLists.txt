add_executable(update_kernel update_kernel.cc)
target_link_libraries(update_kernel PRIVATE shardkeep_device)
shardkeep_configure(update_kernel)

add_executable(swarm swarm/main.cc swarm/simulated_worker.cc swarm/votes.cc)
target_link_libraries(swarm PRIVATE shardkeep_program shardkeep_rpc shardkeep_worker)
shardkeep_configure(swarm)
