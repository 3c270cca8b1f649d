// A channel of 2 by 1 with periodic ends and a plate inside. It has all that a reader may lose: a
// reversed curve, a curve in two groups and one in none, a name in two dimensions, a surface in two
// groups, and a line off the plane. `write.sh` makes the .msh files from it.
Point(1) = {0, 0, 0}; Point(2) = {2, 0, 0}; Point(3) = {2, 1, 0}; Point(4) = {0, 1, 0};
Point(5) = {1, 0.25, 0}; Point(6) = {1, 0.75, 0}; Point(7) = {5, 5, 3};
MeshSize{:} = 0.7;
Line(1) = {1, 2}; Line(2) = {2, 3}; Line(3) = {4, 3}; Line(4) = {1, 4}; Line(5) = {5, 6};
Line(6) = {3, 7};
Curve Loop(1) = {1, 2, -3, -4}; Plane Surface(1) = {1}; Curve{5} In Surface{1};
Periodic Curve{2} = {4} Translate{2, 0, 0};
Physical Curve("duct") = {1, -3}; Physical Curve("floor") = {1};
Physical Curve("inlet") = {4}; Physical Curve("outlet") = {2}; Physical Curve("plate") = {5};
Physical Surface("duct") = {1}; Physical Surface("air") = {-1};
