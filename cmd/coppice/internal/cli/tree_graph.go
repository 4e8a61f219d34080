package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The signs of the graph.
const (
	signStart    = "o"
	signSnapshot = "*"
	signTicks    = ":"
	signNow      = "@"
)

// vertex is a session's start, one of its snapshots, or its present.
type vertex struct {
	sign, text string
	snapshot   *coppicev1.Snapshot
	parent     *vertex
	// children descend from the vertex. The first carries its line on, and the
	// others branch off.
	children []*vertex
}

func (v *vertex) hangOff(parent *vertex) {
	v.parent, parent.children = parent, append(parent.children, v)
}

// drawFamily draws newest first, as `git log --graph --topo-order` does.
func drawFamily(family []relative, allTicks bool) []string {
	vertices := map[string]*vertex{} // by the id of the snapshot, or of the session that starts there
	for _, r := range family {
		addRelative(vertices, r)
	}
	g := graph{allTicks: allTicks}
	g.draw(vertices[family[0].session.GetId()], "")
	return g.lines
}

// addRelative hangs whatever has lost its parent off the start of its session.
func addRelative(vertices map[string]*vertex, r relative) {
	s := r.session
	title := strings.TrimSpace(s.GetId() + " " + s.GetName())
	start := &vertex{sign: signStart, text: title + "  " + formatTime(s.GetCreateTime()) + "  "}
	switch point, parent := vertices[s.GetParentSnapshotId()], vertices[s.GetParentSessionId()]; {
	case s.GetParentSessionId() == "":
		start.text += "created"
	case parent == nil:
		start.text += "forked from " + s.GetParentSessionId() + ", which is gone"
	case point == nil:
		start.text += "forked from a snapshot that is gone"
		start.hangOff(parent)
	default:
		start.text += "forked"
		start.hangOff(point)
	}

	own := map[string]*vertex{}
	for _, snapshot := range r.snapshots {
		own[snapshot.GetId()] = &vertex{sign: signSnapshot, text: describeSnapshot(snapshot), snapshot: snapshot}
	}
	for _, snapshot := range r.snapshots {
		own[snapshot.GetId()].hangOff(cmp.Or(own[snapshot.GetParentSnapshotId()], start))
		vertices[snapshot.GetId()] = own[snapshot.GetId()]
	}
	vertices[s.GetId()] = start

	now := &vertex{sign: signNow, text: title + "  " + word(s.GetState())}
	now.hangOff(cmp.Or(own[s.GetHeadSnapshotId()], start))
	for v := now; v != start; v = v.parent { // the way to the present is the straight one
		siblings := v.parent.children
		copy(siblings[1:], siblings[:slices.Index(siblings, v)])
		siblings[0] = v
	}
}

func describeSnapshot(s *coppicev1.Snapshot) string {
	cause := word(s.GetCause())
	if s.GetCause() == coppicev1.SnapshotCause_SNAPSHOT_CAUSE_ROLLBACK {
		cause = "left by a rollback"
	}
	text := fmt.Sprintf("%s  %s  %s, %s", strings.TrimSpace(s.GetId()+" "+s.GetName()), formatTime(s.GetCreateTime()), word(s.GetKind()), cause)
	if command := s.GetBeforeCommand(); command != "" {
		text += ", before: " + abridge(command)
	}
	return text
}

type graph struct {
	allTicks bool
	lines    []string
}

// draw adds what descends from v, and then v. Lanes are the lines to its left.
func (g *graph) draw(v *vertex, lanes string) {
	newest, count := v, 1
	for g.folds(v) && g.folds(newest.children[0]) {
		newest, count = newest.children[0], count+1
	}
	for i, child := range newest.children {
		if i == 0 {
			g.draw(child, lanes)
		} else {
			g.draw(child, lanes+"| ")
			g.lines = append(g.lines, lanes+"|/")
		}
	}
	line := v.sign + " " + v.text
	if count >= leastFolded {
		line = fmt.Sprintf("%s %d scheduled snapshots, %s to %s", signTicks, count,
			formatTime(v.snapshot.GetCreateTime()), formatTime(newest.snapshot.GetCreateTime()))
	}
	g.lines = append(g.lines, lanes+line)
}

// folds reports whether v is a tick at which nothing branches off or ends.
func (g *graph) folds(v *vertex) bool {
	return !g.allTicks && isTick(v.snapshot) && len(v.children) == 1
}
