// A cylinder of diameter one in a far field of diameter twenty, as rings of curved triangles.
// gmsh -2 cylinder.geo writes cylinder.msh, and -setnumber cells 12 makes it twice as fine.
DefineConstant[ cells = 6 ];  // along a quarter of the wall
rings = 2 * cells;
inner = 0.5;
outer = 10;

Point(100) = {0, 0, 0};
x[] = {1, 0, -1, 0};
y[] = {0, 1, 0, -1};
For k In {0:3}
  Point(1 + k) = {inner * x[k], inner * y[k], 0};
  Point(5 + k) = {outer * x[k], outer * y[k], 0};
EndFor
For k In {0:3}
  Circle(1 + k) = {1 + k, 100, 1 + (k + 1) % 4};
  Circle(5 + k) = {5 + k, 100, 5 + (k + 1) % 4};
  Line(9 + k) = {1 + k, 5 + k};
EndFor
For k In {0:3}
  Curve Loop(1 + k) = {9 + k, 5 + k, -(9 + (k + 1) % 4), -(1 + k)};
  Plane Surface(1 + k) = {1 + k};
EndFor

// The rings grow with their radius, so all cells are nearly squares. The diagonals of one quarter
// mirror those of the next: nothing in potential flow fixes the lift, and a lopsided mesh makes some.
Transfinite Curve{1:8} = cells + 1;
Transfinite Curve{9:12} = rings + 1 Using Progression (outer / inner)^(1 / rings);
Transfinite Surface{1, 3} Right;
Transfinite Surface{2, 4} Left;

Physical Curve("cylinder") = {1:4};
Physical Curve("far") = {5:8};
Physical Surface("air") = {1:4};

Mesh.ElementOrder = 3;
