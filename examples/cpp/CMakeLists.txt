cmake_minimum_required(VERSION 3.25)
project(score LANGUAGES CXX)

find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(vips REQUIRED IMPORTED_TARGET vips-cpp)
# ONNX Runtime's packages lay out their headers in several ways.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

add_executable(score score.cpp)
target_compile_features(score PRIVATE cxx_std_20)
target_include_directories(score SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
# Libraries from conda-forge need the C++ library that lies beside them, which may be newer than the compiler's.
target_link_directories(score PRIVATE ${vips_LIBRARY_DIRS})
target_link_libraries(score PRIVATE ${ONNXRUNTIME_LIBRARY} PkgConfig::vips nlohmann_json::nlohmann_json)
