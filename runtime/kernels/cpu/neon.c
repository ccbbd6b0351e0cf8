/* Arm NEON with the dot product extension, as in Orin and the Raspberry Pi 5. */
#include "neon_common.h"

#define multiply_rows multiply_by_dots

#include "templates.h"

const InstructionSet neon_kernels = {"neon-dotprod", TEMPLATE_FUNCTIONS};
