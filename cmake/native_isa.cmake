# Narrows LATENTA_ISAS to what this machine would choose, which builds in half the time.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -xc++ /dev/null
  OUTPUT_VARIABLE macros ERROR_QUIET)
if(macros MATCHES "__AMX_BF16__")
  set(LATENTA_ISAS avx512_bf16 amx) # Linux may not grant the tiles.
elseif(macros MATCHES "__AVX512BF16__")
  set(LATENTA_ISAS avx512_bf16)
elseif(macros MATCHES "__AVX512VNNI__")
  set(LATENTA_ISAS avx512_vnni)
elseif(macros MATCHES "__AVX512VL__")
  set(LATENTA_ISAS avx512)
elseif(macros MATCHES "__AVX2__")
  set(LATENTA_ISAS avx2)
else()
  set(LATENTA_ISAS ${isas})
endif()
