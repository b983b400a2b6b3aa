// For kernels that share a long list of arguments, given as a macro of X(type, name): its three uses.
#pragma once

#define AS_FIELD(type, name) type name;
#define AS_PARAMETER(type, name) type name,
#define AS_VALUE(type, name) name,
