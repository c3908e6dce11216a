# Installs the headers, the static and the shared library, and the files of CMake and pkg-config.
include(CMakePackageConfigHelpers)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latenta)
install(TARGETS latenta latenta_c EXPORT latenta-targets)
install(DIRECTORY include/latenta TYPE INCLUDE)
install(EXPORT latenta-targets NAMESPACE latenta:: DESTINATION ${config_dir})
write_basic_package_version_file(latenta-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/latenta-config.cmake.in latenta-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/latenta-config.cmake
  ${PROJECT_BINARY_DIR}/latenta-config-version.cmake
  DESTINATION ${config_dir})

# The paths in it are relative to the file itself, so an installation can be moved.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/latenta.pc.in latenta.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/latenta.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
