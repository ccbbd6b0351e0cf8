/* Draftline's operators for NVIDIA GPUs of SM 80 and later. They give the same bits as those in ../cpu. */
#include "attention.cuh"
#include "linear.cuh"
#include "rows.cuh"
#include "summary.cuh"
