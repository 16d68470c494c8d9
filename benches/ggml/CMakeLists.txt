# ggml's own build, cut to the CUDA sources that quantized products and attention need. With
# WHOLE_MODELS, also llama.cpp and the sources that Llama, Qwen, Gemma 3 and gpt-oss need.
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
set(wanted "${products}|${attention}")
if(WHOLE_MODELS)
    string(APPEND wanted "|binbcast|cpy|getrows|norm|rope|scale|set-rows|unary")
    string(APPEND wanted "|argsort|clamp|moe-weighted-reduction|softmax|sumrows|topk-moe")
    string(APPEND wanted "|add-id|concat|gated_delta_net|ssm-conv")
    # The f32 router at 4, 8 and 16 tokens; attention for 2 queries, and with 2 or 8 heads to a KV head.
    string(APPEND wanted "|mmf-instance-ncols_(4|8|16)")
    string(APPEND wanted "|fattn-mma-f16-instance-ncols1_(2-ncols2_4|[1248]-ncols2_8|(4|32)-ncols2_2)")
endif()
list(FILTER sources INCLUDE REGEX "/(${wanted})\\.cu$")
set_target_properties(ggml-cuda PROPERTIES SOURCES "${sources}")
target_link_options(ggml-cuda PRIVATE -s LINKER:-z,lazy)

function(add_worker name source)
    add_executable(${name} ${source})
    target_compile_features(${name} PRIVATE cxx_std_17)
    target_link_libraries(${name} PRIVATE ${ARGN} ${CMAKE_DL_LIBS})
    add_dependencies(${name} ggml-cuda)
endfunction()

if(WHOLE_MODELS)
    add_subdirectory(${GGML_DIR}/.. llama EXCLUDE_FROM_ALL)
    add_worker(llama_model model.cpp llama)
    add_dependencies(llama_model ggml-cpu)
    set_target_properties(llama PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${OUTPUT_DIR})
    target_link_options(llama PRIVATE -s)
    # The worker stands in for one function of ggml-cuda, to send prompts through cuBLAS.
    set_target_properties(llama_model PROPERTIES ENABLE_EXPORTS ON)
else()
    add_worker(ggml_matmul matmul.cpp ggml-base)
    add_worker(ggml_attention attention.cpp ggml-base)
endif()
