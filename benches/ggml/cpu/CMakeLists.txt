# llama.cpp for this machine's CPU, with its own defaults: GGML_NATIVE, OpenMP, repacking and tinyBLAS.
cmake_minimum_required(VERSION 3.24)
project(cpu_peer C CXX)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${OUTPUT_DIR})
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
add_subdirectory(${GGML_DIR}/.. llama EXCLUDE_FROM_ALL)
set_target_properties(llama ggml ggml-base ggml-cpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${OUTPUT_DIR})

function(add_worker name source)
    add_executable(${name} ../${source})
    target_compile_features(${name} PRIVATE cxx_std_17)
    target_compile_definitions(${name} PRIVATE CPU_PEER)
    target_link_libraries(${name} PRIVATE llama ${CMAKE_DL_LIBS})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${OUTPUT_DIR})
endfunction()

add_worker(llama_model model.cpp)
add_worker(ggml_matmul matmul.cpp)
