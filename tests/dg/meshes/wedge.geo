// A sixth of a cylinder, whose flat sides are periodic by a rotation.
SetFactory("OpenCASCADE");
Cylinder(1) = {0, 0, 0, 0, 0, 1, 1, Pi / 3};
MeshSize{:} = 2;
Periodic Surface{5} = {4} Rotate{{0, 0, 1}, {0, 0, 0}, Pi / 3};
Physical Surface("before") = {4}; Physical Surface("after") = {5}; Physical Volume("air") = {1};
