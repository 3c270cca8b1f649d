#!/bin/sh
# Writes the .msh files of this folder. The stored ones come from Gmsh 4.15.2.
set -e
channel() { name=$1; shift; gmsh -v 2 channel.geo -2 -o "channel-$name.msh" "$@"; }
for format in 22 41; do
    channel $format -format msh$format
    channel $format-parametric -format msh$format -save_parametric
    channel $format-parametric-binary -format msh$format -save_parametric -bin
    channel $format-partitioned-binary -format msh$format -part 3 -part_ghosts -bin
    channel $format-all -format msh$format -save_all
    gmsh -v 2 channel.geo -2 -o piece-$format.msh -format msh$format -part 2 -part_split
    rm piece-${format}_2.msh
done
channel 22-pieces -format msh22 -part 3 -setnumber Mesh.PartitionOldStyleMsh2 0
channel 41-partitioned -format msh41 -part 3
gmsh -v 2 wedge.geo -3 -o wedge.msh
gmsh -v 2 ball.geo -3 -order 2 -o ball-2.msh -format msh22
gmsh -v 2 ball.geo -3 -order 5 -o ball-5.msh -bin
