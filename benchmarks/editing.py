"""A function of 40 lines, and a request that changes four of them."""

FUNCTION = '''def summarise_orders(orders, start_date, end_date):
    """Group orders by customer and report totals for a period."""
    if start_date > end_date:
        raise ValueError("the period ends before it starts")
    customers = {}
    skipped = 0
    for order in orders:
        if order["status"] == "cancelled":
            skipped += 1
            continue
        if order["date"] < start_date or order["date"] > end_date:
            continue
        amount = 0.0
        for item in order["items"]:
            amount += item["price"] * item["quantity"]
        if order.get("discount"):
            amount *= 1 - order["discount"]
        entry = customers.setdefault(order["customer"], {"count": 0, "total": 0.0})
        entry["count"] += 1
        entry["total"] += amount
    rows = []
    for name, entry in customers.items():
        average = entry["total"] / entry["count"]
        rows.append({
            "customer": name,
            "orders": entry["count"],
            "total": round(entry["total"], 2),
            "average": round(average, 2),
        })
    rows.sort(key=lambda row: row["total"], reverse=True)
    best = rows[0]["customer"] if rows else None
    revenue = sum(row["total"] for row in rows)
    return {
        "from": start_date.isoformat(),
        "to": end_date.isoformat(),
        "rows": rows,
        "best_customer": best,
        "revenue": round(revenue, 2),
        "cancelled": skipped,
    }'''
REQUEST = (
    f"```python\n{FUNCTION}\n```\n\n"
    "Rename the variable `amount` to `subtotal` in this function. Reply with the whole function."
)
