# Builds the Python module from Kompute's source, unpacked in kp/. Kompute's own project clones three
# repositories and compiles the Vulkan headers eleven times; this one needs no network and compiles them once.
cmake_minimum_required(VERSION 3.20)
project(kp LANGUAGES CXX)

set(PYBIND11_FINDPYTHON ON)
find_package(pybind11 CONFIG REQUIRED)
find_package(Vulkan REQUIRED)
find_package(fmt CONFIG REQUIRED)

foreach(shader ShaderOpMult ShaderLogisticRegression)
    configure_file(kp/src/shaders/glsl/${shader}.hpp.in ${shader}.hpp COPYONLY)
endforeach()

file(GLOB library kp/src/*.cpp)
pybind11_add_module(kp NO_EXTRAS OPT_SIZE ${library} kp/python/src/main.cpp)
set_target_properties(kp PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_features(kp PRIVATE cxx_std_17)
target_include_directories(kp PRIVATE . kp/src/include ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kp PRIVATE Vulkan::Vulkan fmt::fmt-header-only)
target_compile_definitions(kp PRIVATE
    KOMPUTE_BUILD_PYTHON=1
    KOMPUTE_OPT_LOG_LEVEL_DISABLED=1
    KOMPUTE_OPT_ACTIVE_LOG_LEVEL=KOMPUTE_LOG_LEVEL_OFF
    VERSION_INFO="${SKBUILD_PROJECT_VERSION_FULL}")
install(TARGETS kp LIBRARY DESTINATION .)
