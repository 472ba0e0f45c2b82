# What find_package(shardkeep) needs beside the libraries.
include(CMakePackageConfigHelpers)

set(headers ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep)
install(FILES client/feed.h client/model.h client/session.h client/types.h
        DESTINATION ${headers}/client)
install(FILES client/embedded/embedded.h DESTINATION ${headers}/client/embedded)
install(FILES common/status.h common/version.h DESTINATION ${headers}/common)
install(FILES common/base/limits.h DESTINATION ${headers}/common/base)
install(FILES common/sharding/box.h common/sharding/dtype.h common/sharding/manifest.h
              common/sharding/mesh.h
        DESTINATION ${headers}/common/sharding)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep)
install(EXPORT shardkeep NAMESPACE shardkeep:: FILE Targets.cmake DESTINATION ${package})
configure_file(cmake/shardkeep-config.cmake.in shardkeep-config.cmake @ONLY)
write_basic_package_version_file(shardkeep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/Dependencies.cmake ${PROJECT_BINARY_DIR}/shardkeep-config.cmake
              ${PROJECT_BINARY_DIR}/shardkeep-config-version.cmake
        DESTINATION ${package})
