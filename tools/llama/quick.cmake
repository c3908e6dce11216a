# Shortens the build of the pinned llama.cpp for CI, and leaves its source as it is.
#
# ggml and the files that run for every token keep a release build's flags, because they are the
# baseline of the benchmarks. The other files are merged into a few units and are not optimised.

# Compiles the sources of `target` that match `pattern`, and that no earlier call took, as one unit.
function(latenta_merge target unit level pattern)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  set(text "")
  set(others "")
  foreach(source IN LISTS sources)
    if(source MATCHES "(${pattern})\\.cpp$")
      get_filename_component(source "${source}" ABSOLUTE BASE_DIR "${folder}")
      string(APPEND text "#include \"${source}\"\n#undef FILENAME\n")
    else()
      list(APPEND others "${source}")
    endif()
  endforeach()
  set(merged "${CMAKE_BINARY_DIR}/merged/${target}-${unit}.cc")
  file(CONFIGURE OUTPUT "${merged}" CONTENT "${text}")
  set_source_files_properties("${merged}" TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS ${level})
  set_target_properties(${target} PROPERTIES SOURCES "${others};${merged}" UNITY_BUILD OFF)
endfunction()

# Files that define the same private name go to different units. The optimised unit comes first,
# so that the linker keeps its copy of each template.
function(latenta_shorten_build)
  latenta_merge(llama tokens -O3 "llama-(batch|context|graph|hparams|kv-cache|kv-cache-dsa|sampler)")
  latenta_merge(llama core -O0 "^[^/]*|models/(glm5-next|lfm2)")
  latenta_merge(llama models -O0 ".*")
  target_link_options(llama PRIVATE -Wl,-Bsymbolic-functions)

  latenta_merge(llama-common tokens -O3 "^sampling")
  latenta_merge(llama-common json -O0 "^json|jinja/value") # These specialise templates that others use.
  latenta_merge(llama-common templates -O0 "jinja/.*|chat-tts-norm")
  latenta_merge(llama-common chat -O0 "parsers/.*|^chat.*|peg-parser")
  latenta_merge(llama-common rest -O0 ".*")

  latenta_merge(mtmd helpers -O0 "mtmd-helper.*")
  latenta_merge(mtmd rest -O0 ".*")
  latenta_merge(server-context all -O0 ".*")
  latenta_merge(llama-server-impl all -O0 ".*")
  foreach(target cpp-httplib llama-bench-impl llama-perplexity-impl test-llama-archs)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  target_compile_options(test-backend-ops PRIVATE -O1) # It draws its inputs in templates.
endfunction()

cmake_language(DEFER CALL latenta_shorten_build)
