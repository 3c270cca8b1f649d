// An eighth of the unit ball.
SetFactory("OpenCASCADE");
Sphere(1) = {0, 0, 0, 1, 0, Pi / 2, Pi / 2};
Physical Surface("sphere") = {1};
Physical Surface("planes") = {2:4};
Physical Volume("ball") = {1};
Mesh.MeshSizeMin = 1;
Mesh.MinimumCirclePoints = 3;
Mesh.MinimumCurvePoints = 2;
