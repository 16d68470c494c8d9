# ggml's own build, cut to the CUDA sources that quantized products and attention need.
cmake_minimum_required(VERSION 3.24)
project(ggml_peer C CXX)

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${OUTPUT_DIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${OUTPUT_DIR})
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(GGML_BACKEND_DL ON CACHE BOOL "")
set(GGML_NATIVE OFF CACHE BOOL "")
set(GGML_OPENMP OFF CACHE BOOL "")
set(GGML_CUDA ON CACHE BOOL "")
set(GGML_CUDA_GRAPHS ON CACHE BOOL "llama.cpp's default")
set(GGML_CUDA_NCCL OFF CACHE BOOL "")
set(GGML_CUDA_COMPRESSION_MODE none CACHE STRING "")
set(CMAKE_CUDA_ARCHITECTURES 90-real CACHE STRING "")

# NVIDIA's wheels have no stub of the driver; a worker loads the real one.
add_library(CUDA::cuda_driver INTERFACE IMPORTED)
add_subdirectory(${GGML_DIR} ggml EXCLUDE_FROM_ALL)

get_target_property(sources ggml-cuda SOURCES)
set(products "ggml-cuda|convert|fwht|mmf|mmid|mmvf|mmvq|mmq|quantize|mmq-instance-.*")
# fattn.cu takes the address of every vector kernel, so those cannot bind lazily. The others here
# serve 3 or more queries, with 3 or 4 heads to a KV head.
set(attention "fattn|fattn-vec-instance-.*|fattn-mma-f16-instance-ncols1_(4|8|16)-ncols2_4")
list(FILTER sources INCLUDE REGEX "/(${products}|${attention})\\.cu$")
set_target_properties(ggml-cuda PROPERTIES SOURCES "${sources}")
target_link_options(ggml-cuda PRIVATE -s LINKER:-z,lazy)

foreach(worker matmul attention)
    add_executable(ggml_${worker} ${worker}.cpp)
    target_compile_features(ggml_${worker} PRIVATE cxx_std_17)
    target_link_libraries(ggml_${worker} PRIVATE ggml-base ${CMAKE_DL_LIBS})
    add_dependencies(ggml_${worker} ggml-cuda)
endforeach()
