"""The data behind each plot, plotly figures and exports."""
